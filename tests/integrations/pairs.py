"""A layer in vLLM's layout, its pair of calls, and what they should give."""

from typing import NamedTuple

import torch

from lora_ops import Adapters, reference
from lora_ops.integrations import vllm as ours

NUM_SLOTS = 3


class Pair(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor  # with columns to spare on both sides
    a: tuple  # of [L, 1, R, K]
    b: tuple  # of [L, 1, N_s, R]
    offset: int
    scaling: float
    add_inputs: bool

    def first(self, rows):
        return self._replace(x=self.x[:rows], y=self.y[:rows])

    def run(self, meta_args, library=ours):
        """Returns hidden and y."""
        hidden = self.x.new_full((len(self.a), self.x.shape[0], self.a[0].shape[-2]), 7, dtype=torch.float32)
        y = self.y.clone()
        library.lora_shrink(self.x, self.a, hidden, *meta_args, self.scaling)
        library.lora_expand(hidden, self.b, y, *meta_args, self.offset, self.add_inputs)
        return hidden, y

    def assert_right(self, slots, hidden, y):
        """`slots` may be shorter than the batch, whose other rows are padding."""
        slots = slot_ids([*slots, *[-1] * len(self.x)][: len(self.x)], self.x.device)
        adapters = Adapters(*([factor.squeeze(1) for factor in factors] for factors in (self.a, self.b)))
        exact_hidden = self.scaling * reference.shrink(self.x, adapters, slots)
        torch.testing.assert_close(hidden.double(), exact_hidden, rtol=1e-4, atol=1e-4)

        delta = reference.expand(exact_hidden, adapters, slots)
        exact, is_written = self.y.double(), torch.zeros_like(y, dtype=torch.bool)
        columns = slice(self.offset, self.offset + delta.shape[1])
        is_written[(slots >= 0) & (slots < len(self.a[0])), columns] = True
        exact[:, columns] = delta + exact[:, columns] * self.add_inputs
        assert torch.equal(y[~is_written], self.y[~is_written])
        assert_near(y[is_written], exact[is_written], self.x.dtype)


def assert_near(actual, expected, dtype):
    """A few roundings to `dtype`, of values near 1."""
    limit = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=limit, atol=limit)


def make_pair(
    device,
    rows,
    inputs=24,
    widths=(16, 8),
    rank=8,
    dtype=torch.float16,
    num_slots=NUM_SLOTS,
    offset=0,
    scaling=1.0,
    add_inputs=True,
):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, std=1.0):
        return (std * torch.randn(shape, generator=generator)).to(device, dtype)

    a = tuple(normal(num_slots, 1, rank, inputs, std=inputs**-0.5) for _ in widths)
    b = tuple(normal(num_slots, 1, width, rank, std=rank**-0.5) for width in widths)
    y = normal(rows, 2 * offset + sum(widths))
    return Pair(normal(rows, inputs), y, a, b, offset, scaling, add_inputs)


def slot_ids(slots, device):
    return torch.tensor(slots, dtype=torch.int64, device=device)


def prepared(slots, device, most_rows=80, num_slots=NUM_SLOTS, library=ours):
    meta = library.LoRAKernelMeta.make(num_slots, most_rows, device)
    meta.prepare_tensors(slot_ids(slots, device))
    return meta
