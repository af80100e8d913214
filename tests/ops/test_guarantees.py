"""The guarantees of docs/ops.md. Tracing and graphs are in compile_tests/, bad input in test_checks.py."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import lora_ops
from fake_impls import layout
from tests.support.back_ends import call_on_pytorch
from tests.support.layers import (
    CALLS,
    CALLS_OF,
    CASES,
    DTYPES,
    EXPERT_KINDS,
    KINDS,
    cycle,
    expert_options,
    layer_options,
    make_layer,
)
from tests.support.memory import LargestTensor
from tests.support.oracle import assert_right, assert_same_bits, exact


def test_the_pytorch_back_end_reads_no_value():
    """Meta tensors have no values, so any branch on one raises."""
    layer = make_layer("meta", ranks=[16, 3, 0])
    a, b, scaling, ranks = layer.adapters
    y = call_on_pytorch(
        "linear",
        layer.x,
        layer.weight,
        a,
        b,
        call_on_pytorch("route", layer.slots, 3),
        None,
        scaling,
        ranks,
    )
    assert y.shape == layer.y.shape
    layer = make_layer("meta", ranks=[16, 3, 0], expert_map=[0, -1], **KINDS["fused"])
    a, b, scaling, ranks = layer.adapters
    routing = call_on_pytorch("route_moe", layer.slots, layer.topk_ids, 3, 4, layer.expert_map)
    call_on_pytorch("fused_moe_lora", layer.y, layer.x, a, b, routing, layer.topk_weights, scaling, ranks)
    assert call_on_pytorch("shrink", layer.x, a, routing, scaling, ranks).shape == layer.hidden.shape


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "rows"), [("dense", 300), *((kind, n) for kind in KINDS for n in (5, 3000))]
)
def test_no_call_synchronises(kind, rows):
    layer = make_layer("cuda", cycle(rows, 0, -1, 2), ranks=[16, 3, 9], **KINDS[kind])
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = {call: layer.run(call) for call in CALLS_OF[kind]}
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for call, result in results.items():
        assert_right(layer, call, result)


def _poisoned_around(layer, kept):
    """NaN in all that rows `kept`, which are in slot 0 and share an expert, must not depend on.

    They get new neighbours too.
    """
    a, b, scaling, ranks = layer.adapters
    a, b = [part.clone() for part in a], [part.clone() for part in b]
    rank = a[0].shape[-2] if ranks is None else int(ranks[0])
    tokens = kept.view(len(kept), -1).any(1)
    x, y, hidden = layer.x.clone(), layer.y.clone(), layer.hidden.clone()
    x[~(kept if x.dim() == 3 else tokens)] = y[~kept] = hidden[:, ~kept] = hidden[..., rank:] = torch.nan
    for part in [*a, *(part.mT for part in b)]:
        part[1:] = part[0, ..., rank:, :] = torch.nan
        if part.dim() == 4 and part.shape[1] > 1:
            expert = int(layer.experts[kept][0])
            part[0, :expert] = part[0, expert + 1 :] = torch.nan
    if scaling is not None:
        scaling = torch.cat([scaling[:1], scaling[1:] * torch.nan])
    others = torch.arange(len(kept), device=kept.device) % 3 * (len(a[0]) - 1) // 2
    slots = torch.where(tokens, layer.slots, others)
    if layer.topk_ids is not None:
        layer = layer.replace(topk_ids=torch.where(kept, layer.topk_ids, layer.topk_ids.flip(0, 1) - 1))
    if layer.topk_weights is not None:
        layer = layer.replace(topk_weights=torch.where(kept, layer.topk_weights, torch.nan))
    return layer.replace(
        x=x, y=y, hidden=hidden, slots=slots, adapters=lora_ops.Adapters(a, b, scaling, ranks)
    )


def _check_isolation(layer, call):
    kept = layer.slots == 0
    if layer.topk_ids is not None:
        kept = kept[:, None] & (layer.experts == layer.experts[kept].max())
    kept &= kept.flatten().cumsum(0).view_as(kept) % 2 == kept.sum() % 2
    assert_same_bits(_poisoned_around(layer, kept).run(call)[kept], layer.run(call)[kept])


@pytest.mark.parametrize("call", CALLS)
@given(options=layer_options())
def test_a_row_depends_on_its_own_input_and_adapter_only(device, call, options):
    _check_isolation(make_layer(device, **options), call)


@pytest.mark.parametrize("kind", EXPERT_KINDS)
@given(data=st.data())
def test_a_pair_depends_on_its_own_input_adapter_and_expert_only(device, kind, data):
    layer = make_layer(device, **data.draw(expert_options(kind)))
    assume(layer.has_adapter()[layer.slots == 0].any())
    _check_isolation(layer, data.draw(st.sampled_from(CALLS_OF[kind])))


@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_pairs_are_isolated_in_large_batches(device, kind):
    layer = make_layer(device, cycle(513, 1, 0, -1, 0, 2), inputs=16, widths=[16], **KINDS[kind])
    _check_isolation(layer, "add_lora")


@pytest.mark.parametrize("rows", [300, 1100])
def test_rows_are_isolated_in_large_batches(device, rows):
    layer = make_layer(device, cycle(rows, 1, 0, -1, 0, 2), widths=[24], ranks=[5, 16, 9], biased=True)
    _check_isolation(layer, "linear")


@pytest.mark.parametrize(("inputs", "width", "rank"), [(9, 32, 8), (64, 1, 70)])
def test_a_row_has_the_same_bits_at_any_place_in_a_tile(device, inputs, width, rank):
    """In float32 and with odd sizes, where neighbouring rows differ in their alignment."""
    layer = make_layer(device, [0] * 16, inputs, [width], rank, dtype=torch.float32)
    layer.x[1:], layer.y[1:] = layer.x[0], layer.y[0]
    result = layer.run("add_lora")
    assert_same_bits(result, result[:1].expand_as(result))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_has_the_same_bits_in_any_tile(device, dtype):
    """With 40 adapters before it, the last row's tile is no program's first."""
    crowded = make_layer(device, [*range(41)], widths=[24], num_slots=41, dtype=dtype)
    alone = crowded.replace(slots=torch.where(crowded.slots == 40, 40, -1))
    for call in ("linear", "add_lora"):
        assert_same_bits(crowded.run(call)[-1], alone.run(call)[-1])


def _with_bare_rows(device, kind):
    """Rows that lack a slot, a rank or an expert, and NaN in their inputs."""
    ranks, topk_ids = [16, 4, 0, 1, 1, 1, 1, 1], [[0, -1], [0, 1], [4, 3], [1, 2], [2, 3]]
    layer = make_layer(device, [0, -1, 1, 2, 8], num_slots=8, ranks=ranks, topk_ids=topk_ids, **KINDS[kind])
    bare = ~layer.has_adapter()
    layer.x[[1, 3, 4]] = layer.hidden[:, bare] = torch.nan
    return layer, bare


@pytest.mark.parametrize(("kind", "call"), [case for case in CASES if "add" in case[1]])
def test_an_add_leaves_rows_without_an_adapter_bit_for_bit(device, kind, call):
    layer, bare = _with_bare_rows(device, kind)
    layer.y[..., 0] = -0.0
    layer.y.view(torch.int16)[..., 1] = 0x7FA5  # a NaN whose payload arithmetic would not keep
    assert_same_bits(layer.run(call)[bare], layer.y[bare])


@pytest.mark.parametrize(
    ("kind", "call"), [case for case in CASES if case[1] in ("write", "shrink", "expand")]
)
def test_a_write_gives_zeros_to_rows_without_an_adapter(device, kind, call):
    layer, bare = _with_bare_rows(device, kind)
    layer.y.fill_(torch.nan)
    result = layer.run(call)
    assert not result[bare].any()
    assert_right(layer, call, result)


@pytest.mark.parametrize("rows", [9, 100, 300, 1100])
def test_linear_gives_a_row_without_an_adapter_the_bits_of_an_idle_batch(device, rows):
    layer = make_layer(
        device, cycle(rows, 0, -1, 1, 2), inputs=264, widths=[24], ranks=[16, 4, 0], biased=True
    )
    a, b, scaling, _ = layer.adapters
    a[0][2] = b[0][2] = scaling[2] = torch.nan
    bare, idle = ~layer.has_adapter(), layer.replace(slots=torch.full_like(layer.slots, -1))
    assert_same_bits(layer.run("linear")[bare], idle.run("linear")[bare])
    assert_right(idle, "linear")


@pytest.mark.parametrize(("kind", "call"), [("dense", "linear"), *((kind, "add_lora") for kind in KINDS)])
def test_results_repeat(device, kind, call):
    inputs = 4096 if device == "cuda" else 512
    layer = make_layer(device, [1], inputs, widths=[64], rank=32, **KINDS[kind])
    first = layer.run(call)
    for _ in range(100 if device == "cuda" else 2):
        assert_same_bits(layer.run(call), first)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [4, 200, 1100])
def test_error_is_within_twice_pytorchs_plus_two_roundings(device, rows, dtype):
    inputs = 4096 if device == "cuda" else 1024 if rows == 4 else 32
    layer = make_layer(device, cycle(rows, 0, 1, -1), inputs, widths=[128], dtype=dtype)
    (a,), (b,), scaling, _ = layer.adapters
    for call, plain in (("linear", F.linear(layer.x, layer.weight)), ("add_lora", layer.y.clone())):
        for slot in (0, 1):
            own = layer.slots == slot
            plain[own] += F.linear(F.linear(layer.x[own], a[slot]), b[slot]) * float(scaling[slot])
        expected = exact(layer, call)
        limit = 2 * (plain - expected).norm(dim=1) + torch.finfo(dtype).eps * expected.norm(dim=1)
        assert ((layer.run(call) - expected).norm(dim=1) <= limit).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_error_with_experts_is_within_twice_pytorchs_plus_two_roundings(device, kind, dtype):
    inputs, options = 4096 if device == "cuda" else 512, KINDS[kind] | {"projection": "w2", "weighted": dtype}
    layer = make_layer(device, [0, 1, -1], inputs, widths=[128], dtype=dtype, **options)
    ((a,), (b,), scaling, _), plain = layer.adapters, torch.zeros_like(layer.y)
    for token, choice in layer.has_adapter().nonzero().tolist():
        group = int(layer.slots[token]), int(layer.topk_ids[token, choice])
        delta = F.linear(F.linear(layer.x[token, choice], a[group]), b[group])
        plain[token, choice] = delta * float(scaling[group[0]]) * layer.topk_weights[token, choice]
    expected = exact(layer, "write")
    limit = 2 * (plain - expected).norm(dim=-1) + torch.finfo(dtype).eps * expected.norm(dim=-1)
    assert ((layer.run("write") - expected).norm(dim=-1) <= limit).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_scale_does_not_overflow_float16(device, kind):
    layer = make_layer(device, dtype=torch.float16, **KINDS[kind])
    a, b, scaling, _ = layer.adapters
    layer.adapters = lora_ops.Adapters([part * 100 for part in a], [part / 100 for part in b], scaling * 1000)
    assert_right(layer, CALLS_OF[kind][0])


@pytest.mark.parametrize(("kind", "call"), CASES)
def test_bad_ids_and_ranks_are_harmless(device, kind, call):
    slots = [0, 3, -2, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, -(2**63), 1, 2, 0, 2]
    topk_ids = [[4, 3], *[[0, 1]] * 9, [2**32, -(2**63)], [-2, 2**31 - 1]]
    assert_right(make_layer(device, slots, ranks=[2**31 - 1, -5, 17], topk_ids=topk_ids, **KINDS[kind]), call)


@pytest.mark.parametrize(("kind", "call"), [case for case in CASES if case[0] != "dense"])
def test_experts_that_a_copied_routing_has_and_the_adapters_lack_are_harmless(
    device, kind, call, monkeypatch
):
    """A copy has no label, so it is not refused."""
    topk_ids = [[3, 4], [0, 5], [1023, 0], [2, 1], [7, 9]]
    layer = make_layer(device, ranks=[16, 3, 9], topk_ids=topk_ids, **KINDS[kind])
    monkeypatch.setattr(type(layer), "routing", layer.replace(num_experts=1024).routing.clone())
    assert_right(layer, call)


@pytest.mark.parametrize(("kind", "call"), CASES)
def test_a_foreign_routing_reaches_no_memory(device, kind, call, monkeypatch):
    """Its rows are meaningless. The interpreter checks each access, and PyTorch each index."""
    layer = make_layer(device, ranks=[16, 3, 9], **KINDS[kind])
    generator, shape = torch.Generator().manual_seed(0), layer.routing.shape

    def draw(bound):
        return torch.randint(-bound, bound, shape, generator=generator)

    tags = layout.tag(draw(64) + 64, draw(3) + 2, draw(3) + 3)
    for garbage in (draw(9), draw(2**31 - 1), torch.where(draw(2) < 0, draw(8) + 6, tags)):
        monkeypatch.setattr(type(layer), "routing", garbage.int().to(device))
        assert len(layer.run(call)) == len(layer.x)


@pytest.mark.parametrize("kind", ["dense", "fused"])
def test_nothing_is_remembered_by_address(device, kind):
    memory = torch.empty(2, 16384, dtype=torch.bfloat16, device=device)
    for rank, width, offset in ((16, 32, 0), (8, 48, 16), (16, 32, 8)):
        layer = make_layer(device, widths=[width], rank=rank, seed=offset, **KINDS[kind])
        (a,), (b,), scaling, _ = layer.adapters
        a, b = (
            place[: new.numel()].view_as(new).copy_(new) for place, new in zip(memory, (a, b), strict=True)
        )
        y = F.pad(layer.y, (offset, 0))
        layer.replace(adapters=lora_ops.Adapters([a], [b], scaling)).run_onto(
            y, "add_lora", layer.routing, offset
        )
        assert_right(layer, "add_lora", y[..., offset:])


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "rows"), [("dense", 5), ("plain", 600), ("fused", 5)])
def test_calls_run_on_the_current_stream(kind, rows):
    layer, stream = make_layer("cuda", cycle(rows, 0, -1, 1, 0, 2), **KINDS[kind]), torch.cuda.Stream()
    call = CALLS_OF[kind][0]
    layer.run(call)
    late = layer.replace(x=torch.zeros_like(layer.x), slots=torch.full_like(layer.slots, -1))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        late.x.copy_(layer.x)
        late.slots.copy_(layer.slots)
        result = late.run(call)
    stream.synchronize()
    assert_right(layer, call, result)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 300])
@pytest.mark.parametrize("slot", [1, -1])
def test_dependent_launches_in_a_chain_see_each_others_results(rows, slot):
    """Each layer reads the last one's output at once, and reuses its scratch."""
    layer = make_layer("cuda", cycle(rows, slot, -1), inputs=4096, widths=[2048, 2048])
    routing = layer.routing

    def chain(after_each):
        x = layer.x
        for _ in range(8):
            x = lora_ops.linear(x, layer.weight, layer.adapters, routing)
            after_each()
            lora_ops.add_lora_(x, x, layer.adapters, routing)
            after_each()
        return x

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert_same_bits(result, expected)


def test_importing_touches_no_gpu_and_no_optional_package():
    code = (
        "import sys, torch; before = set(sys.modules); import lora_ops\n"
        "assert not torch.cuda.is_initialized()\n"
        "print(*{'triton', 'transformers', 'peft', 'vllm'} & set(sys.modules) - before)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_the_pytorch_back_end_makes_no_copy_of_the_weights_per_row():
    layer = make_layer("cpu", cycle(2048, *range(64)), inputs=1024, widths=[1024], rank=64, num_slots=64)
    (a, b, *_), routing = layer.adapters, layer.routing
    with LargestTensor() as largest:
        call_on_pytorch("add_lora", layer.y, layer.x, a, b, routing)
    assert 0 < largest.elements < 2 * layer.y.numel()


@pytest.mark.parametrize("shared", ["", "ab"])
def test_the_pytorch_back_end_makes_no_copy_of_the_weights_per_pair(shared):
    layer = make_layer("cpu", cycle(1024, 0, 1, 2), 512, [1024], 16, projection="w13", shared=shared)
    (a, b, *_), routing = layer.adapters, layer.routing
    with LargestTensor() as largest:
        call_on_pytorch("fused_moe_lora", layer.y, layer.x, a, b, routing)
    assert 0 < largest.elements < 2 * layer.y.numel()


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "widths"), [(4096, [4096, 1024, 1024]), (14336, [4096])])
@pytest.mark.parametrize("rank", [16, 64])
def test_scratch_is_a_tenth_of_the_output_at_most(inputs, widths, rank):
    layer = make_layer("cuda", [0, 1], inputs, widths, rank)
    x, routing = layer.x.repeat(4096, 1), lora_ops.route(layer.slots.repeat(4096), 3)
    lora_ops.linear(x, layer.weight, layer.adapters, routing)
    torch.cuda.reset_peak_memory_stats()
    y = lora_ops.linear(x, layer.weight, layer.adapters, routing)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= y.nbytes / 10
