"""`shrink_embedding` has one rounding, so it must equal the oracle's result rounded to float32."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lora_ops
from lora_ops import reference
from tests.support.layers import LAYOUTS, cycle, layer_options, make_layer, relaid, with_layouts
from tests.support.oracle import assert_same_bits


def assert_looked_up(layer, token_ids):
    hidden = lora_ops.shrink_embedding(token_ids, layer.adapters, layer.routing)
    assert hidden.is_contiguous()
    assert_same_bits(hidden, reference.shrink_embedding(token_ids, layer.adapters, layer.slots).float())
    return hidden


def with_a(layer, function):
    return layer.replace(adapters=layer.adapters._replace(a=[function(part) for part in layer.adapters.a]))


@given(options=layer_options(), data=st.data())
def test_any_shape_and_layout(device, options, data):
    layouts = st.sampled_from(LAYOUTS)
    layer = with_layouts(make_layer(device, **options), lambda: data.draw(layouts))
    ids = data.draw(st.lists(st.integers(-1, options["inputs"]), min_size=1, max_size=9))
    dtype = data.draw(st.sampled_from([torch.int64, torch.int32]))
    token_ids = torch.tensor(cycle(len(layer.slots), 0, *ids), dtype=dtype, device=device)
    assert_looked_up(layer, relaid(token_ids, data.draw(layouts)))


def test_it_is_shrink_of_one_hot_rows(device):
    layer = make_layer(device, cycle(300, 1, 1, -1, 0, 1, 2), ranks=[16, 5, 9], dtype=torch.float32)
    layer = with_a(layer, lambda part: part.mT.contiguous().mT)
    token_ids = (torch.arange(300, device=device) % 48).view(20, 15).T
    one_hot = torch.nn.functional.one_hot(token_ids, 48).float()
    expected = reference.shrink(one_hot, layer.adapters, layer.slots).float()
    assert_same_bits(assert_looked_up(layer, token_ids), expected)


def test_bad_ids_and_poison_give_zeros(device):
    layer = make_layer(device, [0, 0, 0, 0, 1, 7, -1, 2, 3], num_slots=5, ranks=[3, 0, 99, -2, 16])
    for part in layer.adapters.a:
        part[0, 3:] = part[1] = part[3:] = torch.nan
    layer.adapters.scaling[1] = layer.adapters.scaling[3:] = torch.nan
    token_ids = torch.tensor([5, -100, 48, 2**32 + 5, 5, 5, 5, 47, 5], device=device)
    hidden = assert_looked_up(layer, token_ids)
    assert hidden.count_nonzero((0, 2)).tolist() == [6, 0, 0, 0, 0, 0, 0, 32, 0]


@pytest.mark.parametrize(("shape", "vocabulary"), [((0,), 48), ((3, 0), 48), ((), 48), ((2,), 0)])
def test_the_smallest_sizes(device, shape, vocabulary):
    token_ids = torch.zeros(shape, dtype=torch.int32, device=device)
    assert_looked_up(make_layer(device, [1] * token_ids.numel(), inputs=vocabulary), token_ids)


def test_offsets_past_two_to_the_31(device):
    storage = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)
    layer = make_layer(device, [2, 0, 2], inputs=3, widths=[8], rank=3)
    for strides in ((2**30, 3, 1), (3, 2**30, 1), (3, 1, 2**30)):
        spread = with_a(layer, storage.as_strided((3, 3, 3), strides).copy_)
        assert_looked_up(spread, torch.tensor([2, 1, 0], device=device))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda ids, a: (ids.tolist(), a), TypeError, "token_ids must be a tensor, got list"),
        (lambda ids, a: (ids.float(), a), TypeError, "token_ids must be int32 or int64, got torch.float32"),
        (lambda ids, a: (ids[:4], a), ValueError, "for 4 rows and 3 slots, got one for 5 rows"),
        (lambda ids, a: (ids, []), ValueError, "a must have 1 to 8 slices, got 0"),
        (lambda ids, a: (ids, [a[0][:, None]]), ValueError, r"a\[0\] must be \[L, R, V\], got \[3, 1, 16"),
        (lambda ids, a: (ids, [a[0], a[1][..., :9]]), ValueError, r"a\[1\] must be .* got \[3, 16, 9\]"),
        (lambda ids, a: (ids, [a[0].double()]), TypeError, r"a\[0\] must be float16, bfloat16 or float32"),
        (lambda ids, a: (ids, [a[0], a[1].half()]), TypeError, r"a\[1\] must be torch.bfloat16"),
    ],
)
def test_bad_arguments(change, error, message):
    layer = make_layer("cpu")
    token_ids, a = change(torch.arange(5), layer.adapters.a)
    with pytest.raises(error, match=message):
        lora_ops.shrink_embedding(token_ids, layer.adapters._replace(a=a), layer.routing)
