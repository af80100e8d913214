"""Random arguments of `moe`, by name, and how far a result may be from the reference."""

import torch
from torch.utils._pytree import tree_map_only

import lora_ops
from lora_ops import Adapters, reference


def make_experts(
    device,
    slots=(0, -1, 2, 0, 1),
    hidden=48,
    inner=24,
    experts=4,
    top_k=2,
    rank=16,
    num_slots=3,
    ranks=None,
    slices=2,
    dtype=torch.bfloat16,
    activation="silu",
    biased=False,
    scales=None,
    shared="",
    expert_map=None,
    topk_ids=None,
    strengths=None,
    seed=0,
):
    """`shared` has "a" or "b" if all experts have the same. Past a slot's rank there is NaN."""
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)

    def random(*shape, size=1.0, dtype=dtype):
        return (torch.randn(shape, generator=generator, device=device) * size).to(dtype)

    def adapters(out_features, in_features, count):
        a_shape = num_slots, 1 if "a" in shared else experts, rank, in_features
        b_shape = num_slots, 1 if "b" in shared else experts, out_features // count, rank
        a = [random(*a_shape, size=max(1, in_features) ** -0.5) for _ in range(count)]
        b = [random(*b_shape, size=rank**-0.5) for _ in range(count)]
        if ranks is None:
            return Adapters(a, b)
        for slot, own in enumerate(ranks):
            for matrix in (*a, *(part.mT for part in b)):
                matrix[slot, :, max(own, 0) :] = torch.nan
        scaling = random(num_slots, dtype=torch.float32).abs() / 2 + 0.5
        return Adapters(a, b, scaling, torch.tensor(ranks, dtype=torch.int32, device=device))

    tokens, rows = len(slots), inner if activation == "relu2" else 2 * inner
    ids = experts if expert_map is None else len(expert_map)
    given = {
        # GPT-OSS's activation must meet its limits.
        "x": random(tokens, hidden, size=3.0 if activation == "swiglu_oai" else 1.0),
        "w13": random(experts, rows, hidden, size=max(1, hidden) ** -0.5),
        "w2": random(experts, hidden, inner, size=max(1, inner) ** -0.5),
        "adapters13": adapters(rows, hidden, 1 if activation == "relu2" else slices),
        "adapters2": adapters(hidden, inner, 1),
        "slots": torch.tensor(slots, dtype=torch.int64, device=device),
        "topk_ids": torch.randint(ids, (tokens, top_k), generator=generator, device=device, dtype=torch.int32)
        if topk_ids is None
        else torch.tensor(topk_ids, device=device).view(tokens, top_k),
        "topk_weights": random(tokens, top_k, dtype=torch.float32).softmax(1),
        "activation": activation,
        "bias13": random(experts, rows) if biased else None,
        "bias2": random(experts, hidden) if biased else None,
        "w13_scale": None,
        "w2_scale": None,
        "slot_weights": None if strengths is None else torch.tensor(strengths, device=device).float(),
        "expert_map": None
        if expert_map is None
        else torch.tensor(expert_map, dtype=torch.int32, device=device),
    }
    for name in ("w13", "w2") if scales else ():
        _, n, k = given[name].shape
        shape = {"tensor": (), "channel": (n, 1), "block": (-(-n // 128), -(-k // 128))}[scales]
        given[f"{name}_scale"] = (random(experts, *shape, dtype=torch.float32).abs() + 0.5) / 64
        given[name] = (given[name] * 64).to(torch.float8_e4m3fn)
    return given


def op_arguments(given):
    """For `torch.ops.lora.moe`."""
    found = {name: value for name, value in given.items() if not name.startswith("adapters")}
    for gemm in ("13", "2"):
        adapters = given[f"adapters{gemm}"] or Adapters([], [])
        found |= {field + gemm: value for field, value in adapters._asdict().items()}
    return found


def mapped(function, given):
    return tree_map_only(torch.Tensor, function, given)


def assert_right(given, actual=None):
    """Every row is within a few roundings: of hidden, inner and the result, and with FP8 of both inputs."""
    actual, expected = lora_ops.moe(**given) if actual is None else actual, reference.moe(**given)
    assert (actual.shape, actual.dtype) == (expected.shape, given["x"].dtype)
    eps = torch.finfo(actual.dtype).eps * (8 if actual.dtype == torch.float32 else 2)
    if actual.dtype == torch.float32 and isinstance(given["w13"], lora_ops.PackedWeight):
        eps *= 1.5  # its values are rounded too
    if given["w13_scale"] is not None or given["w2_scale"] is not None:
        eps = 0.1
    # A token's experts can cancel each other.
    parts = torch.eye(given["topk_ids"].shape[1], device=actual.device)
    size = sum(
        reference.moe(**given | {"topk_weights": given["topk_weights"] * part}).norm(dim=1) for part in parts
    )
    error = (actual - expected).norm(dim=1)
    wrong = (~(error <= eps * size)).nonzero().flatten()[:20]
    assert not len(wrong), f"rows {wrong.tolist()} are off by {(error / eps / size)[wrong].tolist()} limits"
