"""Random layers and batches, and the ways in which the tests call the ops on them."""

import dataclasses
import importlib.util
from contextlib import nullcontext

import torch
from hypothesis import strategies as st

import lora_ops
from lora_ops.core.configs import Config
from tests.support.back_ends import patched

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
LAYOUTS = ["packed", "padded", "unaligned", "transposed", "stepped"]
CALLS = ["linear", "add_lora", "shrink", "expand", "expand_add"]
# With experts, "add_lora" is fused_moe_lora, and "write" is the same with add_inputs=False.
JOINT_CALLS = ["add_lora", "write"]
EXPERT_CALLS = [*JOINT_CALLS, "shrink", "expand", "expand_add"]

# Arguments for `make_layer`. Experts get each strategy, whatever the heuristics would choose.
KINDS = {
    "dense": {},
    "plain": {"projection": "w13", "strategy": "ShrinkThenExpand"},
    "fused": {"projection": "w2", "strategy": "FusedShrinkExpand", "weighted": torch.float32},
}
EXPERT_KINDS = ["plain", "fused"]
CALLS_OF = {"dense": CALLS, "plain": EXPERT_CALLS, "fused": JOINT_CALLS}
CASES = [(kind, call) for kind, calls in CALLS_OF.items() for call in calls]


def planning(strategy):
    """Ops take this strategy, under a config that makes a small layer take several steps."""
    if strategy is None or not importlib.util.find_spec("triton"):
        return nullcontext()
    from lora_ops.kernels.strategies import STRATEGIES
    from lora_ops.tuning import lookup

    (named,) = (own for own in STRATEGIES if own.__name__ == strategy)
    chosen, config = lookup.plan, Config(16, 32, 32, 1, 4, 2, split=1, programs=64)

    def plan(query):
        usual = chosen(query)
        return (
            usual
            if query.excluded or len(query.call.op.kernels) == 1
            else usual._replace(strategy=named, main=config)
        )

    return patched(lookup, "plan", plan)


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

    topk_ids: torch.Tensor | None = None  # None in a dense layer
    num_experts: int = 0
    expert_map: torch.Tensor | None = None
    topk_weights: torch.Tensor | None = None
    strategy: str | None = None  # None leaves it to the heuristics
    weight_scale: torch.Tensor | None = None
    weights: torch.Tensor | None = None

    replace = dataclasses.replace

    @property
    def routing(self):
        num_slots = len(self.adapters.a[0])
        if self.topk_ids is None:
            return lora_ops.route(self.slots, num_slots, self.weights)
        experts = self.num_experts, self.expert_map
        return lora_ops.route_moe(self.slots, self.topk_ids, num_slots, *experts, self.weights)

    @property
    def experts(self):
        """Each pair's local expert, or -1."""
        if self.topk_ids is None:
            return None
        ids = self.topk_ids.flatten().tolist()
        if self.expert_map is not None:
            known = dict(enumerate(self.expert_map.tolist()))
            ids = [known.get(own, -1) for own in ids]
        local = [own if 0 <= own < self.num_experts else -1 for own in ids]
        return self.topk_ids.new_tensor(local).view(self.topk_ids.shape)

    def has_adapter(self):
        """[T], or [T, top_k]."""
        num_slots, ranks = len(self.adapters.a[0]), self.adapters.ranks
        has_one = (self.slots >= 0) & (self.slots < num_slots)
        if ranks is not None:
            has_one &= ranks[self.slots.clamp(0, num_slots - 1)] > 0
        if self.weights is not None:
            has_one &= self.weights != 0
        has_one = has_one if has_one.dim() == 1 else has_one.any(1)
        return has_one if self.topk_ids is None else has_one[:, None] & (self.experts >= 0)

    def run(self, call, **scalars):
        """The result of a call: [T, values], or [T, top_k, values]."""
        ops, (a, b, scaling, ranks), routing = torch.ops.lora, self.adapters, self.routing
        if call == "linear":
            return ops.linear(
                self.x, self.weight, a, b, routing, self.bias, scaling, ranks, self.weight_scale, **scalars
            )
        if call == "shrink":
            return ops.shrink(self.x, a, routing, scaling, ranks, **scalars).movedim(0, -2).flatten(-2)
        y = self.y.new_empty_strided(self.y.shape, self.y.stride()).copy_(self.y)
        self.run_onto(y, call, routing, **scalars)
        return y

    def run_onto(self, y, call, routing, offset=0, **scalars):
        ops, (a, b, scaling, ranks), add = torch.ops.lora, self.adapters, "add" in call
        with planning(self.strategy):
            if "expand" in call:
                ops.expand(y, self.hidden, b, routing, ranks, offset, add, **scalars)
            elif self.topk_ids is None:
                ops.add_lora(y, self.x, a, b, routing, scaling, ranks, offset, **scalars)
            else:
                weights = self.topk_weights
                ops.fused_moe_lora(y, self.x, a, b, routing, weights, scaling, ranks, offset, add, **scalars)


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
    projection=None,
    num_experts=4,
    top_k=2,
    topk_ids=None,
    expert_map=None,
    shared="",
    weighted=None,
    strategy=None,
    strengths=None,
):
    """A `projection` of "w13" or "w2" gives a layer with experts, for which the arguments after it are.

    `shared` names those of A and B that all experts share, and `weighted` is the dtype of topk_weights.
    `strengths` are the routing's weights.
    """
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, std=1.0, dtype=dtype):
        return (torch.randn(shape, generator=generator) * std).to(device, dtype)

    def weights(*shape):
        return normal(*shape, std=max(1, shape[-1]) ** -0.5)

    def groups(name):
        return (num_slots, 1 if name in shared else num_experts) if projection else (num_slots,)

    rows, width = (len(slots), top_k) if projection else (len(slots),), sum(widths)
    adapters = lora_ops.Adapters(
        [weights(*groups("a"), rank, inputs) for _ in widths],
        [weights(*groups("b"), n, rank) for n in widths],
        (torch.rand(num_slots, generator=generator) + 0.5).to(device) if scaled else None,
        None if ranks is None else torch.tensor(ranks, dtype=torch.int32, device=device),
    )
    slots = torch.tensor(slots, dtype=torch.int64, device=device)
    layer = Layer(
        slots=slots,
        x=normal(*(rows if projection == "w2" else rows[:1]), inputs),
        weight=weights(width, inputs),
        bias=normal(width) if biased else None,
        adapters=adapters,
        y=normal(*rows, width),
        hidden=normal(len(widths), *rows, *slots.shape[1:], rank, dtype=torch.float32),
        weights=None if strengths is None else torch.tensor(strengths, dtype=torch.float32, device=device),
    )
    if not projection:
        return layer
    if topk_ids is None:
        known = num_experts if expert_map is None else len(expert_map)
        topk_ids = torch.randint(known, rows, generator=generator)
    return layer.replace(
        topk_ids=torch.as_tensor(topk_ids, device=device),
        num_experts=num_experts,
        expert_map=None if expert_map is None else torch.tensor(expert_map, dtype=torch.int32, device=device),
        topk_weights=None if weighted is None else normal(*rows, dtype=weighted),
        strategy=strategy,
    )


def in_fp8(layer, scales):
    """With a "tensor", "channel" or "block" scale. The scales differ, so that a wrong one shows."""
    (outputs, inputs), device = layer.weight.shape, layer.weight.device
    shape = {"tensor": (), "channel": (outputs, 1), "block": (-(-outputs // 128), -(-inputs // 128))}[scales]
    scale = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.25) / 64
    return layer.replace(weight=(layer.weight * 64).to(torch.float8_e4m3fn), weight_scale=scale.to(device))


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


@st.composite
def expert_options(draw, kind):
    """Likewise with experts, under the strategy of a kind."""
    options, num_experts = draw(layer_options()), draw(st.sampled_from([3, 1, 2, 5]))
    maps = st.permutations([*range(num_experts), -1, num_experts])
    return options | {
        "slots": options["slots"][:24],
        "inputs": min(options["inputs"], 136),
        "projection": draw(st.sampled_from(["w13", "w2"])),
        "num_experts": num_experts,
        "top_k": draw(st.sampled_from([2, 1, 3])),
        "expert_map": draw(st.none() | maps),
        "shared": draw(st.sampled_from(["", "a", "b", "ab"])),
        "weighted": draw(st.sampled_from([None, *DTYPES])),
        "strategy": KINDS[kind]["strategy"],
    }


def with_layouts(layer, choose):
    """Every tensor of the layer in a layout of its own, from `choose()`."""
    a, b, scaling, ranks = layer.adapters
    adapters = lora_ops.Adapters(
        [relaid(matrix, choose()) for matrix in a],
        [relaid(matrix, choose()) for matrix in b],
        relaid(scaling, choose()),
        relaid(ranks, choose()),
    )
    names = ["slots", "x", "weight", "bias", "y", "hidden", "topk_ids", "expert_map", "topk_weights"]
    names += ["weights"] * (layer.weights is not None)
    return layer.replace(
        adapters=adapters, **{name: relaid(getattr(layer, name), choose()) for name in names}
    )
