"""The three public names, which need no vLLM."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from lora_ops import Adapters, reference
from lora_ops.integrations.vllm import LoRAKernelMeta, lora_expand, lora_shrink, ops, serving
from tests.integrations.pairs import NUM_SLOTS, assert_near, make_pair, prepared, slot_ids
from tests.support.back_ends import DEVICES

MIXED = [2, -1, 0, 2, 1]
# In the order of slots, the last four rows come before the first four.
LONGER = [2, 2, 1, 1, 0, 0, 0, 0]
LAYERS = {
    "add": {},
    "overwrite at an offset": dict(add_inputs=False, offset=3, scaling=0.5, dtype=torch.bfloat16),
    "split sums": dict(inputs=512, widths=(8,)),
    "float32 of rank 1": dict(rank=1, widths=(5,), dtype=torch.float32),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_values(device, layer):
    pair = make_pair(device, 5, **LAYERS[layer])
    pair.assert_right(MIXED, *pair.run(prepared(MIXED, device).meta_args(5, False)))


def test_held_arguments_follow_each_mapping_and_padding_has_no_adapter(device):
    pair, meta = make_pair(device, 20, widths=(8,)), LoRAKernelMeta.make(NUM_SLOTS, 150, device, [1, 2])
    held = meta.meta_args(20, True)
    pair.assert_right([], *pair.run(held))
    for slots in ([1] * 17 + [0, 2, 0], MIXED, [NUM_SLOTS, -7, 1 << 32, 1], []):
        meta.prepare_tensors(slot_ids(slots, device))
        pair.assert_right(slots, *pair.run(held))


def test_a_call_on_fewer_rows_than_were_prepared(device):
    pair, meta = make_pair(device, 4, widths=(8,)), prepared([], device)
    held = meta.meta_args(4, False)
    meta.prepare_tensors(slot_ids(LONGER, device))
    pair.assert_right(LONGER, *pair.run(held))

    y = torch.zeros_like(pair.y)
    serving.shrink_and_expand(y, pair.x, pair.a, pair.b, meta._tokens, 1.0)
    pair._replace(y=torch.zeros_like(y)).assert_right(LONGER, pair.run(meta.meta_args(4, False))[0], y)


def test_a_compiled_call_on_fewer_rows_than_were_prepared(device):
    pair, meta = make_pair(device, 4, widths=(8,)), prepared([], device)
    step = torch.compile(lambda: pair.run(meta.meta_args(4, False)), backend="eager", fullgraph=True)
    for slots in ([1, 0], LONGER):
        meta.prepare_tensors(slot_ids(slots, device))
        pair.assert_right(slots, *step())


def test_writing_to_the_mapping_changes_nothing(device):
    pair, meta = make_pair(device, 5, widths=(8,)), prepared(MIXED, device)
    meta.token_lora_mapping[:4] = -1
    pair.assert_right(MIXED, *pair.run(meta.meta_args(5, False)))


def test_the_public_attributes():
    meta = prepared(MIXED, "cpu")
    public = [name for name in dir(meta) if not name.startswith("_")]
    assert public == ["make", "meta_args", "prepare_tensors", "token_lora_mapping"]
    with pytest.raises(AttributeError):
        meta.token_lora_mapping = torch.zeros(80, dtype=torch.int32)


def test_weights_with_other_slots_than_max_loras(device):
    pair = make_pair(device, 5, widths=(8,), add_inputs=False)
    pair.assert_right(MIXED, *pair.run(prepared(MIXED, device, num_slots=9).meta_args(5, False)))


def test_no_rows(device):
    hidden, y = make_pair(device, 0).run(prepared([], device).meta_args(0, False))
    assert (hidden.shape, y.shape) == ((2, 0, 8), (0, 24))


def test_a_strided_hidden_of_16_bits_and_a_float32_output(device):
    pair, meta_args = make_pair(device, 5, widths=(8,)), prepared(MIXED, device).meta_args(5, False)
    wide, y = pair.x.new_ones(1, 5, 16), pair.y.float()
    lora_shrink(pair.x, [pair.a[0][:, 0]], wide[..., ::2], *meta_args, 1.0, split_k_reduction="kernel")
    lora_expand(wide[..., ::2], [pair.b[0][:, 0]], y, *meta_args, add_inputs=True)
    assert (wide[..., 1::2] == 1).all()
    assert_near(y, pair.run(meta_args)[1], torch.float16)


@pytest.mark.parametrize(("add_inputs", "scale"), [(True, 1.0), (False, 2.0)])
def test_the_plugins_single_op(device, add_inputs, scale):
    pair = make_pair(device, 6, widths=(8,))
    y = pair.y.float()
    serving.shrink_and_expand(y, pair.x, pair.a, pair.b, prepared(MIXED, device)._tokens, scale, add_inputs)
    adapters = Adapters([pair.a[0][:, 0]], [pair.b[0][:, 0]])
    delta = scale * reference.delta(pair.x, adapters, slot_ids([*MIXED, -1], device))
    assert_near(y, delta + pair.y * add_inputs, torch.float16)


def test_the_kernels_take_the_prepared_routing_and_no_value_is_read(device):
    pair, meta, seen = make_pair(device, 5, widths=(8,)), prepared(MIXED, device), []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            own = getattr(ops, func._opname) if func.namespace == "lora_vllm" else None
            if own is None:
                return func(*args, **kwargs or {})
            with self:
                return own(*args)

    with Recording():
        meta.prepare_tensors(slot_ids(MIXED, device))
        pair.run(meta.meta_args(5, False))
    assert torch.ops.aten._local_scalar_dense.default not in seen
    assert seen.count(torch.ops.lora.route.default) == 1


@pytest.mark.parametrize("where", DEVICES)
def test_one_compiled_graph_serves_every_size_and_mapping(where):
    whole, meta = make_pair(where, 40, offset=2, add_inputs=False), prepared([], where)
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter, fullgraph=True)
    def step(x, y, slots):
        meta.prepare_tensors(slots)
        return whole._replace(x=x, y=y).run(meta.meta_args(x.shape[0], True))

    for rows, slots in ((7, [-1] * 6), (5, MIXED), (4, LONGER), (40, MIXED * 7)):
        pair = whole.first(rows)
        arguments = pair.x.clone(), pair.y.clone(), slot_ids(slots, where)
        for tensor in arguments:
            torch._dynamo.mark_dynamic(tensor, 0)
        pair.assert_right(slots, *step(*arguments))
    assert counter.frame_count == 1


def test_the_ops_keep_to_their_schemas():
    pair, meta_args = make_pair("cpu", 5), prepared(MIXED, "cpu").meta_args(5, False)[:2]
    hidden, a, b = torch.ones(2, 5, 8), [part[:, 0] for part in pair.a], [part[:, 0] for part in pair.b]
    for name, arguments in {
        "_shrink": (hidden, pair.x, a, *meta_args, 1.0),
        "_expand": (pair.y, hidden, b, *meta_args, 0, False),
        "_add_lora": (pair.y, pair.x, a, b, *meta_args, 2.0, True),
    }.items():
        op, version = getattr(torch.ops.lora_vllm, name).default, arguments[0]._version
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
        op(*arguments)
        assert arguments[0]._version > version


BAD_PAIRS = [
    (lambda p: p.first(4), ValueError, r"token_lora_mapping must be .* = \[4\], got \[5\]"),
    (lambda p: p._replace(x=p.x.float()), TypeError, r"a\[0\] must be torch.float32"),
    (lambda p: p._replace(x=p.x.requires_grad_()), ValueError, "inputs requires grad"),
    (lambda p: p._replace(a=p.a[0]), TypeError, "lora_a_weights must be a list or tuple"),
    (lambda p: p._replace(b=(p.b[0].expand(-1, 2, -1, -1),)), ValueError, r"lora_b_weights\[0\] must be"),
    (lambda p: p._replace(b=p.b[:1]), ValueError, "b must have 2 slices"),
    (lambda p: p._replace(a=p.a * 5), ValueError, "1 to 8 slices, got 10"),
    (lambda p: p._replace(offset=1), ValueError, r"at least offset \+ N = 1 \+ 24 columns"),
]


@pytest.mark.parametrize(("spoil", "kind", "message"), BAD_PAIRS)
def test_bad_arguments(spoil, kind, message):
    with pytest.raises(kind, match=message):
        spoil(make_pair("cpu", 5)).run(prepared(MIXED, "cpu").meta_args(5, False))


def test_a_bad_output_or_reduction():
    pair, meta_args = make_pair("cpu", 5), prepared(MIXED, "cpu").meta_args(5, False)
    with pytest.raises(ValueError, match=r"must be \[S, T, R\] = \[2, 5, 8\], got \[2, 5, 16\]"):
        lora_shrink(pair.x, pair.a, torch.empty(2, 5, 16), *meta_args, 1.0)
    with pytest.raises(ValueError, match="split_k_reduction must be 'atomic' or 'kernel', got 'tree'"):
        lora_shrink(pair.x, pair.a, torch.empty(2, 5, 8), *meta_args, 1.0, "tree")


def test_more_rows_than_max_num_tokens():
    with pytest.raises(ValueError, match=r"at most max_num_tokens: \[T\] = \[6\], got \[4\]"):
        make_pair("cpu", 6).run(prepared([-1, -1], "cpu", most_rows=4).meta_args(6, False))


def test_arguments_shaped_like_those_of_vllms_class_are_refused():
    pair = make_pair("cpu", 5)
    theirs = [torch.zeros(length, dtype=torch.int32) for length in (5, 5, 4, 5, 4, 1, 1)]
    with pytest.raises(ValueError, match="not of vLLM's class"):
        lora_shrink(pair.x, pair.a, torch.empty(2, 5, 8), *theirs, 1.0)
    with pytest.raises(ValueError, match="not of vLLM's class"):
        lora_expand(torch.ones(2, 5, 8), pair.b, pair.y, *theirs)


def test_a_bad_mapping_leaves_the_last_one():
    with pytest.raises(ValueError, match="max_loras must be 1 to 1024"):
        LoRAKernelMeta.make(1025, 8, "cpu")
    meta = prepared(MIXED, "cpu", most_rows=5)
    with pytest.raises(ValueError, match=r"up to max_num_tokens = 5, got \[6\]"):
        meta.prepare_tensors(torch.zeros(6, dtype=torch.int32))
    with pytest.raises(TypeError, match="must be int32 or int64"):
        meta.prepare_tensors(torch.zeros(5))
    assert meta.token_lora_mapping.tolist() == MIXED


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 300, 3000])
def test_one_cuda_graph_serves_every_mapping(rows):
    pair, meta = make_pair("cuda", rows, inputs=1024, offset=8, add_inputs=False), prepared([], "cuda", 4096)

    def step():
        delta = torch.ones_like(pair.y)
        serving.shrink_and_expand(delta, pair.x, pair.a, pair.b, meta._tokens, 1.0, add_inputs=False)
        return *pair.run(meta.meta_args(rows, True)), delta

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hidden, y, delta = step()
    adapters = Adapters(*([part[:, 0] for part in factors] for factors in (pair.a, pair.b)))
    for slots in ((MIXED * rows)[:rows], [1] * (rows - 3), [-1] * rows, [2, 0]):
        mapping = slot_ids(slots, "cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            meta.prepare_tensors(mapping)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph.replay()
        pair.assert_right(slots, hidden, y)
        exact = reference.delta(pair.x, adapters, slot_ids(slots + [-1] * (rows - len(slots)), "cuda"))
        assert_near(delta[:, : exact.shape[1]], exact, torch.float16)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_graph_that_prepares_more_rows_than_it_calls_on(device, backend):
    pair, meta = make_pair(device, 4), prepared([0], device)

    @torch.compile(backend=backend, fullgraph=True)
    def step(slots):
        meta.prepare_tensors(slots)
        return pair.run(meta.meta_args(4, False))

    pair.assert_right(LONGER, *step(slot_ids(LONGER, device)))
    pair.assert_right(LONGER, *pair.run(meta.meta_args(4, False)))
