"""The guarantees of docs/ops.md. Tracing and graphs are in compile_tests/, bad arguments in test_checks.py."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torch.utils._python_dispatch import TorchDispatchMode

import lora_ops
from lora_ops import portable
from tests.support.layers import CALLS, DTYPES, cycle, layer_options, make_layer
from tests.support.oracle import assert_right, assert_same_bits, exact


def test_the_portable_back_end_reads_no_value():
    """Meta tensors have no values, so any branch on one raises."""
    layer = make_layer("meta", ranks=[16, 3, 0])
    a, b, scaling, ranks = layer.adapters
    y = portable.linear(layer.x, layer.weight, a, b, portable.route(layer.slots, 3), None, scaling, ranks)
    assert y.shape == layer.y.shape


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [5, 300, 3000])
def test_no_call_synchronises(rows):
    layer = make_layer("cuda", cycle(rows, 0, -1, 2), ranks=[16, 3, 9])
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = {call: layer.run(call) for call in CALLS}
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for call, result in results.items():
        assert_right(layer, call, result)


def _poisoned_around(layer, kept):
    """NaN in all that rows `kept`, which are in slot 0, must not depend on; and new neighbours."""
    a, b, scaling, ranks = layer.adapters
    a, b = [part.clone() for part in a], [part.clone() for part in b]
    rank = a[0].shape[1] if ranks is None else int(ranks[0])
    x, y, hidden = layer.x.clone(), layer.y.clone(), layer.hidden.clone()
    x[~kept] = y[~kept] = hidden[:, ~kept] = hidden[:, :, rank:] = torch.nan
    for part in [*a, *(part.mT for part in b)]:
        part[1:] = part[0, rank:] = torch.nan
    if scaling is not None:
        scaling = torch.cat([scaling[:1], scaling[1:] * torch.nan])
    others = torch.arange(len(kept), device=kept.device) % 3 * (len(a[0]) - 1) // 2
    slots = torch.where(kept, layer.slots, others)
    return layer.replace(
        x=x, y=y, hidden=hidden, slots=slots, adapters=lora_ops.Adapters(a, b, scaling, ranks)
    )


def _check_isolation(layer, call):
    kept = layer.slots == 0
    kept &= kept.cumsum(0) % 2 == kept.sum() % 2
    assert_same_bits(_poisoned_around(layer, kept).run(call)[kept], layer.run(call)[kept])


@pytest.mark.parametrize("call", CALLS)
@given(options=layer_options())
def test_a_row_depends_on_its_own_input_and_adapter_only(device, call, options):
    _check_isolation(make_layer(device, **options), call)


@pytest.mark.parametrize("rows", [300, 1100])
def test_rows_are_isolated_in_large_batches(device, rows):
    layer = make_layer(device, cycle(rows, 1, 0, -1, 0, 2), widths=[24], ranks=[5, 16, 9], biased=True)
    _check_isolation(layer, "linear")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_has_the_same_bits_in_any_tile(device, dtype):
    """With 40 adapters before it, the last row's tile is no program's first."""
    crowded = make_layer(device, [*range(41)], widths=[24], num_slots=41, dtype=dtype)
    alone = crowded.replace(slots=torch.where(crowded.slots == 40, 40, -1))
    for call in ("linear", "add_lora"):
        assert_same_bits(crowded.run(call)[-1], alone.run(call)[-1])


@pytest.mark.parametrize("call", ["add_lora", "expand_add"])
def test_an_add_leaves_rows_without_an_adapter_bit_for_bit(device, call):
    layer = make_layer(device, [0, -1, 1, 2, 8], num_slots=8, ranks=[16, 4, 0, 1, 1, 1, 1, 1])
    layer.y[:, 0], layer.x[~layer.has_adapter()] = -0.0, torch.nan
    layer.y.view(torch.int16)[:, 1] = 0x7FA5  # a NaN whose payload arithmetic would not keep
    assert_same_bits(layer.run(call)[[1, 3, 4]], layer.y[[1, 3, 4]])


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


@pytest.mark.parametrize("call", ["linear", "add_lora"])
def test_results_repeat(device, call):
    layer = make_layer(device, [1], inputs=4096, widths=[64], rank=32)
    first = layer.run(call)
    for _ in range(100 if device == "cuda" else 2):
        assert_same_bits(layer.run(call), first)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [4, 200, 1100])
def test_error_is_within_twice_pytorchs_plus_two_roundings(device, rows, dtype):
    inputs = 4096 if device == "cuda" or rows == 4 else 64
    layer = make_layer(device, cycle(rows, 0, 1, -1), inputs, widths=[128], dtype=dtype)
    (a,), (b,), scaling, _ = layer.adapters
    for call, plain in (("linear", F.linear(layer.x, layer.weight)), ("add_lora", layer.y.clone())):
        for slot in (0, 1):
            own = layer.slots == slot
            plain[own] += F.linear(F.linear(layer.x[own], a[slot]), b[slot]) * float(scaling[slot])
        expected = exact(layer, call)
        limit = 2 * (plain - expected).norm(dim=1) + torch.finfo(dtype).eps * expected.norm(dim=1)
        assert ((layer.run(call) - expected).norm(dim=1) <= limit).all()


def test_a_large_scale_does_not_overflow_float16(device):
    layer = make_layer(device, dtype=torch.float16)
    a, b, scaling, _ = layer.adapters
    layer.adapters = lora_ops.Adapters([part * 100 for part in a], [part / 100 for part in b], scaling * 1000)
    assert_right(layer, "linear")


@pytest.mark.parametrize("call", CALLS)
def test_bad_ids_and_ranks_are_harmless(device, call):
    slots = [0, 3, -2, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, -(2**63), 1, 2]
    assert_right(make_layer(device, slots, ranks=[2**31 - 1, -5, 17]), call)


@pytest.mark.parametrize("call", CALLS)
def test_a_foreign_routing_reaches_no_memory(device, call, monkeypatch):
    """Its rows are meaningless. The interpreter checks each access, and PyTorch each index."""
    layer = make_layer(device, ranks=[16, 3, 9])
    generator = torch.Generator().manual_seed(0)
    for bound in (4, 9, 2**31 - 1):
        garbage = torch.randint(-bound, bound, layer.routing.shape, generator=generator).int().to(device)
        monkeypatch.setattr(type(layer), "routing", garbage)
        assert len(layer.run(call)) == len(layer.x)


def test_nothing_is_remembered_by_address(device):
    memory = torch.empty(2, 4096, dtype=torch.bfloat16, device=device)
    for rank, width, offset in ((16, 32, 0), (8, 48, 16), (16, 32, 8)):
        layer = make_layer(device, widths=[width], rank=rank, seed=offset)
        (a,), (b,), scaling, _ = layer.adapters
        a, b = (
            place[: new.numel()].view_as(new).copy_(new) for place, new in zip(memory, (a, b), strict=True)
        )
        y = F.pad(layer.y, (offset, 0))
        lora_ops.add_lora_(y, layer.x, lora_ops.Adapters([a], [b], scaling), layer.routing, offset)
        assert_right(layer, "add_lora", y[:, offset:])


@pytest.mark.gpu
def test_calls_run_on_the_current_stream():
    layer, stream = make_layer("cuda"), torch.cuda.Stream()
    layer.run("linear")
    late = layer.replace(x=torch.zeros_like(layer.x))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        late.x.copy_(layer.x)
        result = late.run("linear")
    stream.synchronize()
    assert_right(layer, "linear", result)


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


class _LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.elements = max(self.elements, result.numel())
        return result


def test_the_portable_back_end_makes_no_copy_of_the_weights_per_row():
    layer = make_layer("cpu", cycle(2048, *range(64)), inputs=1024, widths=[1024], rank=64, num_slots=64)
    (a, b, *_), routing = layer.adapters, layer.routing
    with _LargestTensor() as largest:
        portable.add_lora(layer.y, layer.x, a, b, routing)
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
