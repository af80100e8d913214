"""What only a real GPU shows about the launches."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.support.layers import CALLS, EXPERT_KINDS, JOINT_CALLS, KINDS, cycle, make_layer
from tests.support.oracle import assert_right

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.gpu


def test_no_batch_size_compiles_after_a_warm_up_on_powers_of_two():
    def serve(rows):
        layer = make_layer(
            "cuda", cycle(rows, 0, -1, 2), inputs=256, widths=[64, 32], rank=8, ranks=[8, 3, 5]
        )
        for call in ("linear", "add_lora", "shrink", "expand"):
            assert_right(layer, call)

    for rows in (16, 32, 64, 128, 256, 512):
        serve(rows)
    with mock.patch.object(triton.JITFunction, "_do_compile", side_effect=AssertionError("compiled")):
        for rows in range(1, 301):
            serve(rows)


def test_no_number_of_tokens_compiles_after_a_warm_up_with_experts():
    def serve(tokens):
        layer = make_layer("cuda", cycle(tokens, 0, -1, 2), projection="w13", top_k=8)
        assert_right(layer, "add_lora")

    for power in range(10):
        serve(1 << power)
    with mock.patch.object(triton.JITFunction, "_do_compile", side_effect=AssertionError("compiled")):
        for tokens in range(1, 301):
            serve(tokens)


@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_experts_without_dependent_launch(kind):
    from lora_ops.kernels import device

    layer = make_layer("cuda", cycle(600, 0, -1, 2), **KINDS[kind])
    older = device.target_of(layer.x.device)._replace(has_dependent_launch=False)
    with mock.patch.object(device, "target_of", return_value=older):
        assert_right(layer, "add_lora")


@pytest.mark.parametrize("rows", [20, 300, 3000])
def test_the_path_for_gpus_without_tma_or_dependent_launch(rows):
    from lora_ops.kernels import device

    layer = make_layer("cuda", cycle(rows, 0, -1, 2), inputs=520, biased=True)
    older = device.target_of(layer.x.device)._replace(
        has_tma=False, has_dependent_launch=False, shared_memory=64 * 1024
    )
    with mock.patch.object(device, "target_of", return_value=older):
        assert_right(layer, "linear")


def test_the_switch_turns_dependent_launch_off(monkeypatch):
    from lora_ops.kernels import device

    monkeypatch.setenv("LORA_OPS_DISABLE_PDL", "1")
    assert not device.target_of.__wrapped__(torch.device("cuda", 0)).has_dependent_launch


def run_ragged_dense():
    for rows, inputs, widths, rank in [(5, 264, [40, 8], 24), (77, 1032, [136], 8), (333, 77, [33, 7, 1], 7),
                                       (2501, 136, [72, 24], 70)]:  # fmt: skip
        layer = make_layer(
            "cuda", cycle(rows, 2, -1, 0, 7, 2), inputs, widths, rank, ranks=[3, 0, 99], biased=True
        )
        for call in CALLS:
            assert_right(layer, call)


def run_ragged_experts():
    for tokens in (7, 601):  # one for each way of routing
        for kind in EXPERT_KINDS:
            layer = make_layer(
                "cuda", cycle(tokens, 2, -1, 0, 7, 2), 77, [33, 7], 7, ranks=[3, 0, 99],
                num_experts=3, expert_map=[2, -1, 0, 1, 3], **KINDS[kind],
            )  # fmt: skip
            for call in JOINT_CALLS:
                assert_right(layer, call)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("run", ["run_ragged_dense", "run_ragged_experts"])
def test_memcheck_is_clean_on_ragged_shapes(run):
    """Without PyTorch's caching, each tensor is an allocation of its own, whose ends the tool sees."""
    tool = [
        "compute-sanitizer",
        "--tool=memcheck",
        "--error-exitcode=1",
        "--kernel-name=regex=^(route|(sort|collect|place)_pairs|shrink|expand|chain|project)_kernel",
    ]
    code = f"from {__name__} import {run}; {run}()"
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(
        [*tool, sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout
