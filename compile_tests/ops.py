"""The ops as the dispatcher knows them, and a sample call of each.

The list comes from the namespace, not from the package, so an op without a sample fails every test.
"""

import torch

from fake_impls import layout
from tests.support.expert_layers import make_experts, op_arguments
from tests.support.layers import cycle, make_layer

OPS = sorted(
    name.removeprefix("lora::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("lora::")
)
NUM_SLOTS, TOP_K = 3, 2

# A case is an op's name, and after a hyphen the projection if the layer has experts.
EXPERT_CASES = ["route_moe-w13", "fused_moe_lora-w13", "fused_moe_lora-w2", "shrink-w13", "expand-w2"]
CASES = [name for name in OPS if "_moe" not in name and not name.startswith("_")] + EXPERT_CASES
# Programs reach these only through autograd, which is how test_training.py compiles them.
INTERNAL_CASES = [name for name in OPS if name.startswith("_")] + [
    "_factor_gradient-w13",
    "_input_gradient-w2",
]


def op_of(case):
    return case.partition("-")[0]


def overload(case):
    return getattr(torch.ops.lora, op_of(case)).default


def mutates(case):
    return overload(case)._schema.is_mutable


def row_dimensions(case, arguments, rows):
    """Each tensor whose size follows from T, that dimension, and its size for `rows`."""
    sizes = dict.fromkeys(("slots", "topk_ids", "topk_weights", "token_ids", "x", "y"), (0, rows))
    sizes["hidden"] = 1, rows
    if case in EXPERT_CASES:
        sizes["routing"] = 1, layout.moe_shape(rows, TOP_K, NUM_SLOTS)[1]
    else:
        sizes["routing"] = 0, layout.length(rows, NUM_SLOTS)
    return [(arguments[name], *sizes[name]) for name in sizes if arguments.get(name) is not None]


def sample(case, device, rows=20, seed=0):
    """The op's arguments by name, in the schema's order, without the scalars. The seed moves all ids too."""
    turn, projection = seed % 3, case.partition("-")[2]
    layer = make_layer(
        device,
        cycle(rows, *[(0, -1, 2, 1), (-1,), (2, 2, 0, -1, 1)][turn]),
        ranks=cycle(6, 16, 5, 9)[turn : turn + 3],
        biased=True,
        seed=seed,
        projection=projection,
        top_k=TOP_K,
        expert_map=cycle(10, 3, -1, 0, 2, 1)[turn : turn + 5],
        weighted=torch.float32 if projection == "w2" else None,
    )
    values = vars(layer) | layer.adapters._asdict()
    values |= {
        "routing": layer.routing,
        "token_ids": (torch.arange(rows, device=device) * 7 + seed) % 50 - 1,
        "num_slots": NUM_SLOTS,
        "offset": 0,
        "add_inputs": projection != "w2",
        "d_y": layer.y,
        "scalars": [0] * 12,
        "dropout": None,
        "seed": None,
        "has_no_base": False,
        "transposed": bool(projection),
    }
    if "gradient" in case:
        values["hidden"] = layer.hidden.to(layer.x.dtype)
    if case in ("moe", "_expert_gemm"):
        values = expert_layer_sample(device, layer.slots, turn, seed)
    if case == "_activation_gradient":
        values = activation_sample(device, rows, seed)
    return {
        argument.name: "" if argument.name.endswith("_format") else values[argument.name]
        for argument in overload(case)._schema.arguments
        if not argument.kwarg_only
    }


def expert_layer_sample(device, slots, turn, seed):
    ranks, expert_map = cycle(6, 16, 5, 9)[turn : turn + 3], cycle(10, 3, -1, 0, 2, 1)[turn : turn + 5]
    given = make_experts(device, slots.tolist(), ranks=ranks, expert_map=expert_map, biased=True, seed=seed)
    base = {"weight": given["w13"], "bias": given["bias13"], "weight_scale": None, "transposed": False}
    return op_arguments(given) | base


def activation_sample(device, rows, seed):
    generator = torch.Generator().manual_seed(seed)
    widths = {"z": [48], "z_delta": [48], "d_inner": [24], "d_inner_delta": [24], "topk_weights": []}
    tensors = {name: torch.randn(rows, TOP_K, *width, generator=generator) for name, width in widths.items()}
    tensors = {name: tensor.to(device, torch.bfloat16) for name, tensor in tensors.items()}
    return tensors | {"activation": "silu", "delta_slices": 2}


class Call(torch.nn.Module):
    """One call of an op, which returns what the op returns or what it mutated."""

    def __init__(self, case):
        super().__init__()
        self.op = overload(case)

    def forward(self, arguments):
        result = self.op(*arguments.values())
        return arguments["y"] if result is None else result


def eager_result(case, arguments):
    return Call(case)(arguments | ({"y": arguments["y"].clone()} if mutates(case) else {}))
