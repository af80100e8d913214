"""Random 4-bit weights, and their values by the formats' definitions."""

import torch

import lora_ops

_E2M1 = [
    (-1) ** (code >> 3)
    * ((code & 1) / 2 if code & 6 == 0 else (1 + (code & 1) / 2) * 2 ** ((code >> 1 & 3) - 1))
    for code in range(16)
]

# The format, the group (0 for all of K), the scales' dtype, and whether there are zero points.
KINDS = {
    "gptq": ("int4", 128, torch.bfloat16, False),
    "awq": ("int4", 32, torch.float16, True),
    "channel": ("int4", 0, torch.float32, True),
    "mxfp4": ("fp4", 32, torch.float8_e8m0fnu, False),
    "nvfp4": ("fp4", 16, torch.float8_e4m3fn, False),
    "nf4": ("nf4", 64, torch.float32, False),
    "bnb_fp4": ("bnb_fp4", 128, torch.float32, False),
    "int4_by_16": ("int4", 16, torch.float8_e5m2, True),
}


def random_parts(kind, shape, device="cpu"):
    """The codes, scales and zeros of a weight that keeps x's size."""
    name, group, dtype, has_zeros = KINDS[kind]
    generator, groups = torch.Generator().manual_seed(0), (*shape[:-1], shape[-1] // (group or shape[-1]))
    codes, zeros = (
        torch.randint(16, size, generator=generator, dtype=torch.uint8) for size in (shape, groups)
    )
    size = shape[-1] ** -0.5 / {"int4": 5, "fp4": 3}.get(name, 0.5)
    scales = (torch.rand(groups, generator=generator) * 1.5 + 0.25) * size
    return codes.to(device), scales.to(dtype).to(device), zeros.to(device) if has_zeros else None


def random_packed(kind, shape, device="cpu"):
    return lora_ops.pack_weight(*random_parts(kind, shape, device), format=KINDS[kind][0])


def values_of(codes, scales, zeros, name):
    """In float64. bitsandbytes' tables are the formats' own, and have a test against that library."""
    table = {"int4": range(16), "fp4": _E2M1}.get(name) or lora_ops.formats.named(name).values
    values, group = (
        torch.tensor(table, dtype=torch.float64)[codes.long()],
        codes.shape[-1] // scales.shape[-1],
    )
    if name == "int4":
        values -= 8 if zeros is None else zeros.repeat_interleave(group, -1)
    return values * scales.double().repeat_interleave(group, -1)


def with_packed_experts(given, kind13, kind2):
    """Replaces the weights among `moe`'s arguments. A kind of None leaves its weight as it is."""
    return given | {
        name: random_packed(kind, given[name].shape, given["x"].device)
        for name, kind in (("w13", kind13), ("w2", kind2))
        if kind
    }


def assert_close_rows(actual, expected, dtype):
    """Each row is within two roundings, in norm: the weight's own, and the result's."""
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    limit = max(2 * torch.finfo(dtype).eps, 2e-6) * expected.norm(dim=-1)
    wrong = ~((actual - expected).norm(dim=-1) <= limit)
    assert not wrong.any(), f"rows {wrong.nonzero().flatten().tolist()[:20]} are wrong"
