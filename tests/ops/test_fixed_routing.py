"""One routing at a fixed address serves a call on any number of its first rows."""

import pytest
import torch

import lora_ops
from lora_ops.ops.fixed_routing import new_fixed_routing, route_into
from tests.support.layers import CALLS, Layer, cycle, make_layer
from tests.support.oracle import assert_same_bits
from tests.support.training import gradients


def with_routing(layer, routing):
    return type("Routed", (Layer,), {"routing": routing})(**vars(layer))


@pytest.mark.parametrize("routed", [0, 5, 20, 70])
def test_a_call_has_the_bits_that_a_routing_of_its_own_gives(device, routed):
    """Fewer rows than the call's were routed, as many, or more, with adapters past the call's end."""
    slots, routing = cycle(routed, 2, -1, 0, 0, 7), new_fixed_routing(70, 3, device)
    route_into(routing, torch.tensor(slots, dtype=torch.int64, device=device))
    layer = make_layer(device, [*slots, *[-1] * 20][:20], inputs=264, widths=[24], ranks=[16, 5, 9])
    fixed = with_routing(layer, routing)
    for call in CALLS:
        assert_same_bits(fixed.run(call), layer.run(call))
    found, expected = gradients(fixed, "linear"), gradients(layer, "linear")
    torch.testing.assert_close(found, expected)


def test_it_refuses_more_rows_or_other_slots():
    routing, layer = new_fixed_routing(2, 3, "cpu"), make_layer("cpu")
    with pytest.raises(ValueError, match="too many"):
        route_into(routing, layer.slots)
    for wrong in (routing, new_fixed_routing(8, 6, "cpu")):
        with pytest.raises(ValueError, match="routing must come from"):
            lora_ops.linear(layer.x, layer.weight, layer.adapters, wrong)
