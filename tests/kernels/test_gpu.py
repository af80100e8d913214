"""What only a real GPU shows about the launches."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.support import expert_layers
from tests.support.back_ends import patched
from tests.support.layers import CALLS, EXPERT_KINDS, JOINT_CALLS, KINDS, cycle, in_fp8, make_layer
from tests.support.oracle import assert_right, assert_right_in_fp8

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
    with patched(device, "target_of", return_value=older):
        assert_right(layer, "add_lora")


@pytest.mark.parametrize("rows", [20, 300, 3000])
def test_the_path_for_gpus_without_tma_or_dependent_launch(rows):
    from lora_ops.kernels import device

    layer = make_layer("cuda", cycle(rows, 0, -1, 2), inputs=520, biased=True)
    older = device.target_of(layer.x.device)._replace(
        has_tma=False, has_wgmma=False, has_dependent_launch=False, shared_memory=64 * 1024
    )
    with patched(device, "target_of", return_value=older):
        assert_right(layer, "linear")


def test_a_call_without_gradients_enters_the_dispatcher_once():
    layer = make_layer("cuda")
    with mock.patch.object(torch._ops.OpOverload, "redispatch", side_effect=AssertionError("twice")):
        assert_right(layer, "linear")


@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_replays_of_a_routing_in_two_launches_see_each_new_batch(kind):
    layer = make_layer("cuda", cycle(600, 0, -1, 2), **KINDS[kind])
    layer.run("add_lora")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer.run("add_lora")
    for _ in range(50):
        layer.slots.random_(-1, 3)
        layer.topk_ids.random_(-1, layer.num_experts)
        graph.replay()
        assert_right(layer, "add_lora", y)


def test_the_experts_gemm_keeps_every_adapter_when_it_is_short_of_registers():
    from lora_ops.core.configs import Config
    from lora_ops.kernels.experts.strategy import ExpertGemm
    from lora_ops.kernels.strategy import Plan
    from lora_ops.tuning import lookup

    def plan(query):
        given = Plan(ExpertGemm, main=Config(32, 128, 64, 1, 4, 3, 2, registers=128))
        return ExpertGemm.completed(given, query.call.shape.rounded(), query.target)

    with patched(lookup, "plan", plan):
        layer = expert_layers.make_experts("cuda", cycle(512, *range(6)), 2048, 768, 32, 2, 32, 6)
        expert_layers.assert_right(layer)


def test_the_switch_turns_dependent_launch_off(monkeypatch):
    from lora_ops.kernels import device

    monkeypatch.setenv("LORA_OPS_DISABLE_PDL", "1")
    assert not device.target_of.__wrapped__(torch.device("cuda", 0)).has_dependent_launch


MAPPED = {"num_experts": 3, "expert_map": [2, -1, 0, 1, 3]}
RAGGED = {
    "5 rows": (5, 264, [40, 8], 24, {"biased": True}),
    "77 rows": (77, 1032, [136], 8, {"biased": True}),
    "333 rows": (333, 77, [33, 7, 1], 7, {"biased": True}),
    "2501 rows": (2501, 136, [72, 24], 70, {"biased": True}),
    "160 rows": (160, 1032, [136, 8], 8, {"biased": True}),
    "301 rows, two tails": (301, 136, [6136, 8], 8, {"biased": True}),
    "1001 rows, sorted": (1001, 200, [72, 24], 104, {}),
    "9001 rows, sorted, with claimed tiles": (9001, 72, [1000, 24], 104, {}),
    "1001 rows in FP8, sorted": (1001, 1040, [272, 24], 104, {}),
    "45 rows in FP8": (45, 272, [40, 96], 24, {"biased": True}),
    "2501 rows in FP8": (2501, 272, [72, 200], 20, {"biased": True}),
    **{
        f"{tokens} tokens, {kind}": (tokens, 77, [33, 7], 7, KINDS[kind] | MAPPED)
        for kind, tokens in zip(EXPERT_KINDS * 2, (7, 601, 601, 7), strict=False)
    },
}


def run_ragged(name):
    rows, *sizes, options = RAGGED[name]
    layer = make_layer("cuda", cycle(rows, 2, -1, 0, 7, 2), *sizes, ranks=[3, 0, 99], **options)
    if "FP8" in name:
        for scales in ("channel", "block"):
            assert_right_in_fp8(in_fp8(layer, scales))
        return
    if "sorted" in name:
        from lora_ops.kernels.gemm.persistent import strategy

        with (
            patched(strategy.PersistentLinear, "gives_way", return_value=False),
            patched(strategy, "_EVEN_CHUNKS", 0),
        ):
            assert_right(layer, "linear")
        return
    for call in JOINT_CALLS if "tokens" in name else CALLS:
        assert_right(layer, call)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("name", RAGGED)
def test_memcheck_is_clean_on_ragged_shapes(name):
    """Without PyTorch's caching, each tensor is an allocation of its own, whose ends the tool sees."""
    tool = [
        "compute-sanitizer",
        "--tool=memcheck",
        "--error-exitcode=1",
        "--kernel-name=regex=^[a-z_]+_kernel$",
    ]
    code = f"from {__name__} import run_ragged; run_ragged({name!r})"
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(
        [*tool, sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout
