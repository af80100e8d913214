"""Runs a layer as vLLM would and as we would, on its real weight, before the first request.

Names and shapes cannot show that a weight has been permuted, that a method has been patched, or that a
kernel is wrong on this GPU. Different results do.
"""

import torch

from lora_ops.integrations.vllm.layers.candidate import Candidate

# The rows, and whether none has an adapter. Few rows and many go to different kernels. With no adapter vLLM's
# code runs inside our op, where its FP8 quantiser is compiled for one row and for several.
_BATCHES = ((24, False), (1024, False), (1, True), (24, True))
_MOST_SLOTS = 8
# In the worst row, as a share of the typical row. A row that lost its adapter is off by over half.
_TOLERANCE = 0.05
# The two sides round x to FP8 under different scales, or only one of them does.
_FP8_TOLERANCE = 0.25


def take_over_if_it_agrees(candidate: Candidate) -> bool:
    """It needs the slots to be empty, and leaves them so."""
    meta, device = candidate.meta, candidate.ranks.device
    generator, used = torch.Generator(device).manual_seed(0), min(meta.max_loras, _MOST_SLOTS)
    projections = candidate.projections()
    # Each adapter's term is as large as the base's.
    for adapters, gain in projections:
        for a, b in zip(adapters.a, adapters.b, strict=True):
            a[:used].normal_(std=a.shape[-1] ** -0.5, generator=generator)
            b[:used].normal_(std=gain * b.shape[-1] ** -0.5, generator=generator)
    candidate.enable_slots(used)

    errors = []
    for rows, no_lora in sorted({(min(rows, meta.max_num_tokens), no_lora) for rows, no_lora in _BATCHES}):
        slots = (torch.arange(rows, device=device) + 1) % (1 if no_lora else used + 1) - 1
        meta.prepare_tensors(slots, no_lora)
        call = candidate.sample_call(rows, generator)
        candidate.give_back()
        expected = call()
        candidate.take_over()
        errors.append(_error(call(), expected))

    meta.prepare_tensors(torch.empty(0, dtype=torch.int32, device=device))
    candidate.enable_slots(0)
    for adapters, _ in projections:
        for matrix in (*adapters.a, *adapters.b):
            matrix[:used].zero_()
    tolerance = _FP8_TOLERANCE if candidate.chooses_fp8_scales else _TOLERANCE
    agrees = all(error < tolerance for error in errors)
    if not agrees:
        candidate.give_back()
    return agrees


def warm_up(candidate: Candidate) -> None:
    """So that no request waits for Triton. vLLM runs no size between its graphs' and the largest step's."""
    generator = torch.Generator(candidate.ranks.device)
    for power in range(candidate.meta.max_num_tokens.bit_length()):
        candidate.sample_call(1 << power, generator)()


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """NaN if either has one, or if there is nothing to compare with."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return torch.nan
    actual, expected = actual.float(), expected.float()
    return ((actual - expected).square().mean(1).max() / expected.square().mean()).sqrt().item()
