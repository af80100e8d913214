"""The ops as the dispatcher knows them, and a sample call of each.

The list comes from the namespace, not from the package, so an op without a sample fails every test.
"""

import torch

import lora_ops
from tests.support.layers import cycle, make_layer

OPS = sorted(
    name.removeprefix("lora::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("lora::")
)
NUM_SLOTS = 3

# Where an argument has the batch's rows, or a length that follows from them.
ROW_DIMENSIONS = {"slots": 0, "routing": 0, "x": 0, "y": 0, "hidden": 1}


def overload(name):
    return getattr(torch.ops.lora, name).default


def mutates(name):
    return overload(name)._schema.is_mutable


def sample(name, device, rows=20, seed=0, **layer_options):
    """The op's arguments by name, in the schema's order, without the scalars. The seed moves the slots too."""
    slots = cycle(rows, *[(0, -1, 2, 1), (-1,), (2, 2, 0, -1, 1)][seed % 3])
    options = {"ranks": [16, 5, 9][seed % 3 :] + [16, 5, 9][: seed % 3], "biased": True} | layer_options
    layer = make_layer(device, slots, seed=seed, **options)
    values = vars(layer) | layer.adapters._asdict()
    values |= {
        "routing": lora_ops.route(layer.slots, NUM_SLOTS),
        "num_slots": NUM_SLOTS,
        "offset": 0,
        "add_inputs": True,
    }
    return {
        argument.name: values[argument.name]
        for argument in overload(name)._schema.arguments
        if not argument.kwarg_only
    }


class Call(torch.nn.Module):
    """One call of an op, which returns what the op returns or what it mutated."""

    def __init__(self, name):
        super().__init__()
        self.op = overload(name)

    def forward(self, arguments):
        result = self.op(*arguments.values())
        return arguments["y"] if result is None else result


def eager_result(name, arguments):
    return Call(name)(arguments | ({"y": arguments["y"].clone()} if mutates(name) else {}))
