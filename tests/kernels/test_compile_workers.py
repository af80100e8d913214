"""Forked processes fill Triton's cache, and nothing depends on them."""

import os
import signal
import socket
import time
from contextlib import suppress
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from lora_ops.kernels import compile_workers, compiler
from tests.support.ahead_of_time import compiling_for


@triton.jit
def fill_kernel(y, VALUE: tl.constexpr):
    tl.store(y, VALUE)


@pytest.fixture
def compile_three(tmp_path, monkeypatch):
    """Returns how many of three kernels this process had to compile itself."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(compile_workers.VARIABLE, "2")

    def run(interrupt=False):
        y = torch.empty(1, device="meta")
        launches = [compiler.Launch(fill_kernel, 1, (y, value), {}) for value in range(3)]
        with (
            mock.patch.object(ASTSource, "make_ir", autospec=True, side_effect=ASTSource.make_ir) as make_ir,
            compiling_for("sm90") as kernels,
        ):
            with suppress(KeyboardInterrupt), compiler.ahead_of_use(may_fork=True):
                for launch in launches:
                    launch.compile()
                if interrupt:
                    raise KeyboardInterrupt
            for launch in launches:
                launch.compile()
        assert all(kernel.asm["cubin"] for kernel in kernels[3:])
        return make_ir.call_count

    return run


def test_the_workers_compile_and_a_warm_cache_needs_none(compile_three):
    assert compile_three() == 0
    with mock.patch.object(os, "fork", side_effect=AssertionError("forked")):
        assert compile_three() == 0


@pytest.mark.parametrize("fault", ["no fork", "a worker dies", "a worker hangs", "switched off"])
def test_this_process_compiles_what_the_workers_have_not(compile_three, monkeypatch, fault):
    if fault == "no fork":
        monkeypatch.setattr(os, "fork", mock.Mock(side_effect=BlockingIOError))
    elif fault == "switched off":
        monkeypatch.setenv(compile_workers.VARIABLE, "0")
    else:
        monkeypatch.setattr(compile_workers, "_PATIENCE_SECONDS", 0.1)
        monkeypatch.setattr(
            compile_workers, "_work", lambda *_: (time.sleep(30 * (fault == "a worker hangs")), os._exit(1))
        )
    began = time.monotonic()
    assert compile_three() == 3
    assert time.monotonic() - began < 25


@pytest.mark.parametrize(("cores", "ranks", "expected"), [(4, 1, 4), (200, 1, 16), (32, 8, 4), (4, 8, 0)])
def test_by_default_the_ranks_share_the_cores(monkeypatch, cores, ranks, expected):
    monkeypatch.delenv(compile_workers.VARIABLE, raising=False)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    assert compile_workers.most_processes() == expected


def test_an_interrupt_waits_for_no_compile_and_spoils_no_later_one(compile_three):
    with mock.patch.object(os, "fork", side_effect=AssertionError("forked")):
        assert compile_three(interrupt=True) == 3


def test_a_bad_number_of_processes_is_refused(monkeypatch):
    monkeypatch.setenv(compile_workers.VARIABLE, "many")
    with pytest.raises(ValueError, match="LORA_OPS_COMPILE_PROCESSES must be a number"):
        compile_workers.most_processes()


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setenv(compile_workers.VARIABLE, "2")


def test_a_job_that_hangs_costs_the_patience_of_one_job(two_workers, monkeypatch):
    monkeypatch.setattr(compile_workers, "_PATIENCE_SECONDS", 1)
    began = time.monotonic()
    compile_workers.run_in_forks([lambda: time.sleep(100), *[lambda: None] * 60])
    assert time.monotonic() - began < 15


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("is_at_the_fork", [False, True])
def test_a_worker_runs_no_signal_handler_of_the_program(two_workers, tmp_path, number, is_at_the_fork):
    def fork(fork=os.fork):
        if not (pid := fork()) and is_at_the_fork:
            signal.raise_signal(number)
        return pid

    before = signal.signal(number, lambda *_: (tmp_path / "checkpoint").touch())
    try:
        with mock.patch.object(os, "fork", fork):
            compile_workers.run_in_forks([lambda: signal.raise_signal(number)] * 2)
        assert not (tmp_path / "checkpoint").exists()
        signal.raise_signal(number)
        assert (tmp_path / "checkpoint").exists()
    finally:
        signal.signal(number, before)


def test_a_worker_holds_no_socket_of_the_program_and_ends_by_itself(two_workers, tmp_path):
    def report():
        seconds_left, _ = signal.getitimer(signal.ITIMER_REAL)
        (tmp_path / "held").write_text(f"{os.readlink(f'/proc/self/fd/{ours.fileno()}')} {seconds_left > 0}")

    ours, theirs = socket.socketpair()
    with ours, theirs:
        compile_workers.run_in_forks([report, lambda: None])
    assert (tmp_path / "held").read_text() == f"{os.devnull} True"
