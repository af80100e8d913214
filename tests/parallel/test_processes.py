"""Real processes, with gloo on loopback. The cases are one test, so that xdist starts each group once."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


def output_of(*arguments):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    settings = dict(
        GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", PYTHONPATH=str(ROOT)
    )
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=400)
        finally:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGTERM)
    assert launcher.returncode == 0, output
    return output


def test_cases(tmp_path):
    output = output_of("-m", "tests.parallel.processes", tmp_path)
    for processes in (2, 4):
        assert output.count(f"cases passed on {processes} processes") == processes


def test_example():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    output = output_of(*torchrun, "docs/examples/sharded.py")
    assert "plain: 2 processes agree with one" in output
    assert "fully sharded: 2 processes agree with one" in output
