import json
import sys
from unittest import mock

import pytest
import torch

import lora_ops
from lora_ops import cli
from lora_ops.bench import dense, driver, results, sweeps, workload

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "lora_ops.bench.plot", raising=False)
    monkeypatch.delattr(lora_ops.bench, "plot", raising=False)


@pytest.mark.usefixtures("no_matplotlib")
def test_every_sweep_of_every_suite_is_printed_and_saved_without_matplotlib(bench, capsys, tmp_path):
    for earlier in ("steps-graph.png", "mine.png"):
        (tmp_path / earlier).touch()
    saved = bench("--rows 5")
    assert (saved["version"], saved["complete"], saved["machine"]["torch"]) == (2, True, torch.__version__)
    assert {(record["suite"], record["sweep"]) for record in saved["records"]} == {
        (suite, sweep) for suite in ("dense", "experts") for sweep in ("rows", "rank", "adapters", "mix")
    }
    outcomes = [outcome for record in saved["records"] for outcome in record["implementations"].values()]
    assert all(outcome["us"] > 0 for outcome in outcomes)
    printed = capsys.readouterr().out
    assert printed.count(" eager ") == len(saved["records"]) + printed.count("\nmean ")
    assert "No plot: plots need matplotlib" in printed
    assert all(f"5 rows, {mix} " in printed for mix in ("identical", "bare rows", "combined"))
    assert {path.name for path in tmp_path.iterdir()} == {"results.json", "mine.png"}
    with pytest.raises(SystemExit, match="need matplotlib"):
        bench(f"--plot {tmp_path}/results.json")


def test_the_fp8_suite_checks_and_times_both_kinds_of_scale(bench, monkeypatch):
    monkeypatch.setattr(workload, "scaled_down", lambda _: ((256, (128, 128)),))
    (record,) = bench("--suite fp8 --sweep rows --rows 5")["records"]
    assert all(
        record["implementations"][name]["us"] > 0 for name in ("base", "linear", "with_lora", "blocks")
    )


def test_the_four_bit_suites_check_and_time_their_packed_weights(bench, monkeypatch):
    monkeypatch.setattr(workload, "scaled_down", lambda _: ((256, (128, 128)),))
    with mock.patch.object(lora_ops, "linear", wraps=lora_ops.linear) as linear:
        records = bench("--suite int4 nf4 --sweep rows --rows 5")["records"]
    assert {call.args[1].format for call in linear.call_args_list} == {"int4", "nf4"}
    assert [list(record["implementations"]) for record in records] == [["base", "idle", "linear"]] * 2


def test_the_busy_batches_are_timed_on_another_models_block_with_their_means(bench, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    saved = bench("--suite dense --sweep busy busy-skewed --rows 160 256 320 --block Qwen3-32B")
    assert saved["suites"]["dense"]["title"].startswith("Dense, Qwen3-32B block")
    assert [record["case"]["adapters"] for record in saved["records"]] == [16, 32, 128]
    mean = sum(results.figures(record, "overhead")["with_lora"] for record in saved["records"][:2]) / 2
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("mean")]
    assert line.endswith(f" {mean:.1%}")
    assert {path.name for path in tmp_path.glob("*.png")} == {"busy-eager.png", "busy-skewed-eager.png"}


def test_saved_results_are_drawn_again_with_failures_and_negative_overheads(bench, tmp_path):
    pytest.importorskip("matplotlib")
    saved = bench("--sweep rows --rows 1 4")
    first = (tmp_path / "rows-eager.png").read_bytes()
    for record in saved["records"]:
        record["implementations"] |= {"vllm": {"status": "wrong"}, "sglang": {"status": "ok", "us": 1.0}}
    saved["records"].append(saved["records"][0] | {"sweep": "mix", "place": "bare rows"})
    results.write(saved, tmp_path / "results.json")
    bench(f"--plot {tmp_path}/results.json")
    assert (tmp_path / "rows-eager.png").read_bytes() != first
    assert (tmp_path / "mix-eager.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("suite", "op"), [("dense", "add_lora_"), ("experts", "add_moe_lora_")])
def test_a_wrong_row_of_ours_ends_the_run_and_earlier_cases_stay(bench, monkeypatch, tmp_path, suite, op):
    right = getattr(lora_ops, op)

    def drops_the_last_row(y, *arguments):
        before = y[-1].clone()
        right(y, *arguments)
        if len(y) > 200:
            y[-1] = before

    monkeypatch.setattr(lora_ops, op, drops_the_last_row)
    with pytest.raises(SystemExit, match=r"wrong values at 201 rows.*worst row"):
        bench(f"--suite {suite} --sweep rows --rows 2 201")
    saved = results.read(tmp_path / "results.json")
    assert ([record["place"] for record in saved["records"]], saved["complete"]) == ([2], False)


@pytest.mark.usefixtures("no_matplotlib")
def test_a_case_too_large_for_the_memory_is_skipped(bench, monkeypatch, capsys):
    implementations = dense.Dense.implementations

    def short_of_memory(suite, case):
        if case.rows == 2:
            raise torch.OutOfMemoryError
        return implementations(suite, case)

    monkeypatch.setattr(dense.Dense, "implementations", short_of_memory)
    saved = bench("--suite dense --sweep rows --rows 2 3")
    assert ([record["place"] for record in saved["records"]], saved["complete"]) == ([3], False)
    assert "skipped, out of memory" in capsys.readouterr().out


@pytest.mark.usefixtures("no_matplotlib")
@pytest.mark.parametrize("suite", ["dense", "experts"])
def test_peers_that_cannot_be_imported_are_reported(bench, monkeypatch, capsys, suite):
    start = sweeps.SweepSuite.__init__

    def with_peers(self, *arguments):
        start(self, *arguments)
        self.has_peers = True

    monkeypatch.setattr(sweeps.SweepSuite, "__init__", with_peers)
    for peer in ("vllm", "sglang"):
        monkeypatch.setitem(sys.modules, peer, None)
    outcomes = bench(f"--suite {suite} --sweep rows --rows 2 3")["records"][-1]["implementations"]
    assert outcomes["vllm"]["status"] == outcomes["sglang"]["status"] == "absent"
    printed = capsys.readouterr().out
    assert (printed.count("absent"), printed.count("cannot import vllm")) == (4, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rows 0", "from 1 to 65536, got '0'"),
        ("--rows 1,2", "got '1,2'"),
        ("--suite sparse", "invalid choice"),
        ("--mode graph", "needs a GPU"),
        ("--output file", "folder file: it is a file"),
        ("--output file/below", "cannot write to the folder"),
        ("--plot missing", "cannot read missing"),
        ("--plot file", "file does not hold results"),
        ("--plot partial", "partial does not hold results"),
        ("--plot newer", "format version 3"),
        ("--sweep busy --rows 5", "only at --rows 64 160 320 512 1024 2048 4096"),
        ("--suite experts --block Qwen3-32B", "cannot be used with --block"),
        ("--plot file --rows 1", "cannot be used with --rows"),
    ],
)
def test_bad_flags_are_refused_in_one_line_before_any_work(flags, message, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(driver, "run")
    (tmp_path / "file").write_text("text")
    (tmp_path / "partial").write_text(json.dumps({"version": 1}))
    (tmp_path / "newer").write_text(json.dumps({"version": 3}))
    with pytest.raises(SystemExit) as stopped:
        cli.main(["bench", *flags.split()])
    (line,) = (capsys.readouterr().err or stopped.value.code).splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"adapters"', '"other"', "records.0.case.adapters: Field required"),
        ('"floor_us": ', '"floor_us": -', "records.0.floor_us"),
        ('"place": 1', '"place": [1]', "records.0.place"),
        ('"metric": "overhead"', '"metric": "other"', "other"),
        ('"base"', '"other"', "base"),
        ("{", "[" * 100_000, "Invalid JSON"),
    ],
    ids=lambda text: text[:12],
)
@pytest.mark.usefixtures("no_matplotlib")
def test_damaged_results_are_refused_with_the_key(bench, tmp_path, old, new, message):
    text = json.dumps(bench("--suite dense --sweep rows --rows 1"))
    (tmp_path / "damaged").write_text(text.replace(old, new, 1))
    with pytest.raises(SystemExit, match=f"damaged does not hold results.*{message}"):
        bench(f"--plot {tmp_path}/damaged")
