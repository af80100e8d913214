from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import lora_ops
from lora_ops import cli
from lora_ops.tuning import lookup, rules
from lora_ops.tuning.table_file import read_table
from lora_ops.tuning.tiles import Op, Target, Tiles
from tests.support.layers import cycle, make_layer
from tests.support.oracle import assert_right

TARGET = Target(132, 227 * 1024, True, True, "NVIDIA H200", "sm90")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a config.json"),
        (["--dense", "4096"], "as in 4096:4096,1024,1024, got '4096'"),
        (["--dense", "8:8,0"], "got '8:8,0'"),
        (["--experts", "8:8:8"], "HIDDEN:INNER:EXPERTS:TOP_K"),
        (["--experts", "8:8:2:4"], "4 to 1024 experts, got 2"),
        (["--dense", "8:8", "--rank", "16", "513"], "--rank must be 1 to 512, got 513"),
        (["--dense", "8:8", "--rows", "0"], "--rows must be 1 to"),
        (["--dense", "8:8"], "--out, or set LORA_OPS_TUNED_CONFIG_FOLDER"),
        (["--dense", "8:8", "--out", "tables"], "needs a GPU"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(lookup.FOLDER_VARIABLE, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=message):
        cli.main(["tune", *arguments])
    assert not list(tmp_path.iterdir())


def test_an_interrupted_run_resumes(tmp_path, monkeypatch, capsys):
    pytest.importorskip("triton")
    from lora_ops.tuner import filling

    done = []

    def search(problems, *_):
        for problem in problems[:3]:
            done.append(problem)
            yield filling.Result(problem, rules.plan(*problem, TARGET, Tiles(), Tiles()), 1.0, 2.0)
        if problems[3:]:
            raise KeyboardInterrupt

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(filling.device, "target_of", lambda _: TARGET)
    monkeypatch.setattr(filling, "triton", mock.Mock())
    monkeypatch.setattr(filling, "compilers", lambda *_: nullcontext(mock.Mock()))
    monkeypatch.setattr(filling, "search", search)
    folder = tmp_path / "new"
    arguments = ["tune", "--dense", "64:32,16", "--rows", "1", "9", "100", "512", "--out", str(folder)]

    with pytest.raises(SystemExit, match="130"):
        cli.main(arguments)
    assert "[3/5" in capsys.readouterr().out
    assert read_table(folder / "NVIDIA_H200.json").plans.keys() == set(done)
    cli.main(arguments)
    cli.main(arguments)
    assert [(op, shape.rows) for op, shape in done] == [
        *((Op.ADD, rows) for rows in (16, 128, 512)),
        *((Op.LINEAR, rows) for rows in (16, 128)),
    ]
    assert read_table(folder / "NVIDIA_H200.json").plans.keys() == set(done)
    assert [path.name for path in folder.iterdir()] == ["NVIDIA_H200.json"]


@pytest.mark.gpu
def test_calls_use_what_was_tuned(tmp_path, monkeypatch, request):
    monkeypatch.setenv(lookup.FOLDER_VARIABLE, str(tmp_path))
    cli.main(["tune", "--dense", "64:64", "--rows", "512"])
    lookup.reset()
    request.addfinalizer(lookup.reset)
    layer = make_layer("cuda", cycle(300, 0, -1, 2), inputs=64, widths=[64])
    steps = lora_ops.explain(lora_ops.add_lora_, layer.y, layer.x, layer.adapters, layer.routing)
    assert {step["source"] for step in steps} == {"folder"}
    assert_right(layer, "add_lora")
