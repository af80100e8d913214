"""Random layers and batches, and the ways in which the tests call the ops on them."""

import dataclasses

import torch
from hypothesis import strategies as st

import lora_ops

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
LAYOUTS = ["packed", "padded", "unaligned", "transposed", "stepped"]
CALLS = ["linear", "add_lora", "shrink", "expand", "expand_add"]


def relaid(tensor, layout):
    """The same values in other strides. The gaps hold poison, so that reading one shows."""
    if layout == "packed" or tensor is None:
        return tensor
    if layout == "transposed":
        backwards = list(reversed(range(tensor.dim())))
        return tensor.permute(backwards).contiguous().permute(backwards)
    first, step, extra = {"padded": (16, 1, 32), "unaligned": (1, 1, 3), "stepped": (0, 2, 0)}[layout]
    *leading, width = tensor.shape
    poison = torch.nan if tensor.is_floating_point() else 1
    wide = tensor.new_full((*leading, width * step + extra), poison)
    return wide[..., first : first + width * step : step].copy_(tensor)


@dataclasses.dataclass
class Layer:
    slots: torch.Tensor
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    adapters: lora_ops.Adapters
    y: torch.Tensor  # what the in-place calls start from
    hidden: torch.Tensor  # what expand is given: unrelated to x, and not zero past the ranks

    replace = dataclasses.replace

    @property
    def routing(self):
        return lora_ops.route(self.slots, len(self.adapters.a[0]))

    def has_adapter(self):
        num_slots, ranks = len(self.adapters.a[0]), self.adapters.ranks
        in_range = (self.slots >= 0) & (self.slots < num_slots)
        return in_range if ranks is None else in_range & (ranks[self.slots.clamp(0, num_slots - 1)] > 0)

    def run(self, call, **scalars):
        """The result of a call, with one entry per row of the batch in its first dimension."""
        ops, (a, b, scaling, ranks), routing = torch.ops.lora, self.adapters, self.routing
        if call == "linear":
            return ops.linear(self.x, self.weight, a, b, routing, self.bias, scaling, ranks, **scalars)
        if call == "shrink":
            return ops.shrink(self.x, a, routing, scaling, ranks, **scalars).transpose(0, 1).flatten(1)
        y = self.y.new_empty_strided(self.y.shape, self.y.stride()).copy_(self.y)
        if call == "add_lora":
            ops.add_lora(y, self.x, a, b, routing, scaling, ranks, **scalars)
        else:
            ops.expand(y, self.hidden, b, routing, ranks, 0, call == "expand_add", **scalars)
        return y


def make_layer(
    device,
    slots=(0, -1, 1, 0, 2),
    inputs=48,
    widths=(32, 16),
    rank=16,
    num_slots=3,
    dtype=torch.bfloat16,
    ranks=None,
    scaled=True,
    biased=False,
    seed=0,
):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, std=1.0, dtype=dtype):
        return (torch.randn(shape, generator=generator) * std).to(device, dtype)

    def factor(*shape):
        return normal(*shape, std=max(1, shape[-1]) ** -0.5)

    rows, width = len(slots), sum(widths)
    adapters = lora_ops.Adapters(
        [factor(num_slots, rank, inputs) for _ in widths],
        [factor(num_slots, n, rank) for n in widths],
        (torch.rand(num_slots, generator=generator) + 0.5).to(device) if scaled else None,
        None if ranks is None else torch.tensor(ranks, dtype=torch.int32, device=device),
    )
    return Layer(
        slots=torch.tensor(slots, dtype=torch.int64, device=device),
        x=normal(rows, inputs),
        weight=factor(width, inputs),
        bias=normal(width) if biased else None,
        adapters=adapters,
        y=normal(rows, width),
        hidden=normal(len(widths), rows, rank, dtype=torch.float32),
    )


def cycle(rows, *slots):
    return [slots[row % len(slots)] for row in range(rows)]


@st.composite
def layer_options(draw):
    """Arguments for `make_layer`, small enough for the interpreter."""
    num_slots = draw(st.integers(1, 5))
    rank = draw(st.sampled_from([16, 8, 3, 24, 40, 70]))
    rows = draw(st.sampled_from([5, 1, 16, 17, 40, 70, 130]))
    pattern = draw(st.lists(st.integers(-1, num_slots), min_size=1, max_size=7))
    sizes = st.sampled_from([32, 1, 7, 24, 72, 136])
    ranks = st.lists(st.integers(0, rank), min_size=num_slots, max_size=num_slots)
    return {
        "slots": cycle(rows, *draw(st.permutations([0, *pattern]))),
        "inputs": draw(st.sampled_from([64, 1, 9, 40, 264, 520])),
        "widths": draw(st.lists(sizes, min_size=1, max_size=3)),
        "rank": rank,
        "num_slots": num_slots,
        "dtype": draw(st.sampled_from(DTYPES)),
        "ranks": draw(st.none() | ranks.map(lambda given: [max(1, given[0]), *given[1:]])),
        "scaled": draw(st.booleans()),
        "biased": draw(st.booleans()),
        "seed": draw(st.integers(0, 1000)),
    }


def with_layouts(layer, choose):
    """Every tensor of the layer in a layout of its own, from `choose()`."""
    a, b, scaling, ranks = layer.adapters
    adapters = lora_ops.Adapters(
        [relaid(factor, choose()) for factor in a],
        [relaid(factor, choose()) for factor in b],
        relaid(scaling, choose()),
        relaid(ranks, choose()),
    )
    names = ["slots", "x", "weight", "bias", "y", "hidden"]
    return layer.replace(
        adapters=adapters, **{name: relaid(getattr(layer, name), choose()) for name in names}
    )
