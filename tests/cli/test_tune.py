from contextlib import nullcontext
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import lora_ops
from lora_ops import cli
from lora_ops.core.shapes import Op, Shape
from lora_ops.core.target import Target
from lora_ops.tuning import lookup
from lora_ops.tuning.folders import Folder
from lora_ops.tuning.table_file import Table, read_table, write_table
from tests.support.layers import cycle, make_layer
from tests.support.oracle import assert_right

TARGET = Target(132, 227 * 1024, True, True, has_fp8_mma=True, name="NVIDIA H200", architecture="sm90")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a config.json"),
        (["--dense", "4096"], "as in 4096:4096,1024,1024, got '4096'"),
        (["--dense", "8:8,0"], "got '8:8,0'"),
        (["--experts", "8:8:8"], "HIDDEN:INNER:EXPERTS:TOP_K"),
        (["--experts", "8:8:2000:4"], "at most 1024 experts, got 2000"),
        (["--dense", "8:8", "--rank", "16", "513"], "--rank must be 1 to 512, got 513"),
        (["--dense", "8:8", "--rows", "0"], "--rows must be 1 to"),
        (["--dense", "8:8"], "--output, or set LORA_OPS_TUNED_CONFIG_FOLDER"),
        (["--dense", "8:8", "--output", "tables"], "needs a GPU"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(lookup.FOLDER_VARIABLE, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=message):
        cli.main(["tune", *arguments])
    assert not list(tmp_path.iterdir())


@pytest.fixture
def fill(monkeypatch):
    """With an H200 and its compilers stood in for."""
    pytest.importorskip("triton")
    from lora_ops.tuning.search import fill

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(fill.device, "target_of", lambda _: TARGET)
    monkeypatch.setattr(fill._compat, "compiler_target", mock.Mock())
    monkeypatch.setattr(fill, "compilers", lambda *_: nullcontext(mock.Mock()))
    return fill


def test_what_others_wrote_meanwhile_is_kept(tmp_path, monkeypatch, fill):
    path, other = tmp_path / "NVIDIA_H200.json", (Op.ADD, Shape(16, 8, (8,), 4, 2))
    plan = lookup.default_plan(*other, TARGET)

    def search(problems, *_):
        write_table(path, Table(TARGET.name, {other: plan}, notes={"by": ["hand"]}))
        path.chmod(0o600)
        yield fill.Failure(problems[0], "out of memory")
        yield fill.Result(problems[1], plan, 1.0, 2.0)

    monkeypatch.setattr(fill, "search", search)
    with pytest.raises(SystemExit, match="1 of 2 entries were left out"):
        cli.main(["tune", "--dense", "64:64", "--rows", "16", "--output", str(tmp_path)])
    plans = {other: plan, (Op.LINEAR, Shape(16, 64, (64,), 16, 2)): plan}
    assert read_table(path) == Table(TARGET.name, plans, {"by": ["hand"]})
    assert path.stat().st_mode & 0o777 == 0o600


def test_another_gpus_table_under_this_ones_name_is_refused(tmp_path, fill):
    write_table(tmp_path / "NVIDIA_H200.json", Table("NVIDIA H100", {}))
    with pytest.raises(SystemExit, match='gpu is "NVIDIA H100", but the file is named after this GPU'):
        cli.main(["tune", "--dense", "64:64", "--output", str(tmp_path)])
    with pytest.raises(ValueError, match='gpu is "NVIDIA H100", but the file is named after this GPU'):
        Folder(tmp_path, TARGET, "folder")


def test_an_interrupted_run_resumes(tmp_path, monkeypatch, capsys, fill):
    done = []

    def search(problems, *_):
        for problem in problems[:3]:
            done.append(problem)
            yield fill.Result(problem, lookup.default_plan(*problem, TARGET), 1.0, 2.0)
        if problems[3:]:
            raise KeyboardInterrupt

    monkeypatch.setattr(fill, "search", search)
    folder = tmp_path / "new"
    arguments = ["tune", "--dense", "64:32,16", "--rows", "1", "9", "100", "512", "--output", str(folder)]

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
