import re
import sys
from pathlib import Path

import pytest
import torch

from lora_ops import __version__, cli, reference
from lora_ops.cli import demo
from lora_ops.measure.accuracy import row_error
from tests.support.layers import make_layer


def test_the_demo_checks_and_times(capsys):
    cli.main(["demo"])
    printed = capsys.readouterr().out
    assert printed.count("of float64") == 2
    assert re.search(r"base layer +[\d.]+ us\nwith adapters +[\d.]+ us", printed)


def test_the_check_before_timing_sees_one_dropped_adapter():
    layer = make_layer("cpu")
    y, expected = layer.run("linear"), reference.linear(layer.x, layer.weight, layer.adapters, layer.slots)
    assert row_error(y, expected) < 0.01
    y[0] = torch.nn.functional.linear(layer.x[0], layer.weight)
    with pytest.raises(ArithmeticError, match="worst row"):
        row_error(y, expected)


def test_the_version_is_the_packages_and_the_changelogs_newest(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"lora-ops {__version__}\n"
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.findall(r"^## (\S+)", changelog, re.MULTILINE)[0] == __version__


def test_no_command_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([])
    (line,) = capsys.readouterr().err.splitlines()
    assert "lora-ops --help" in line


def test_a_usage_error_shows_no_escape_code(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["demo", "\x1b[2J"])
    assert r"unrecognized arguments: \x1b[2J" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (OSError("no room"), "lora-ops demo: error: no room"),
        (torch.OutOfMemoryError("GPU 0\nis full"), "lora-ops demo: error: GPU 0 is full"),
        (ValueError("bad key \x1b[2J\x9b\u202eé"), r"lora-ops demo: error: bad key \x1b[2J\x9b\u202eé"),
        (KeyboardInterrupt(), 130),
    ],
)
def test_a_command_that_stops_shows_no_traceback(monkeypatch, error, code):
    def run(options):
        raise error

    monkeypatch.setattr(demo, "run", run)
    with pytest.raises(SystemExit) as stopped:
        cli.main(["demo"])
    assert stopped.value.code == code


@pytest.mark.parametrize("command", ["demo", "tune"])
def test_a_command_does_not_import_the_benchmark(monkeypatch, capsys, command):
    monkeypatch.setitem(sys.modules, "lora_ops.cli.bench", None)
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert f"usage: lora-ops {command}" in capsys.readouterr().out
