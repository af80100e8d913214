import functools
import itertools
from unittest import mock

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from fake_impls import layout
from lora_ops.kernels import device
from tests.support.ahead_of_time import GPUS
from tests.support.back_ends import patched, prepare_on_triton


def constants_of(values):
    for value in values:
        if isinstance(value, tuple):
            yield from constants_of(value)
        elif isinstance(value, TensorDescriptor):
            yield from value.block_shape
        elif isinstance(value, (bool, triton.language.constexpr)):
            yield repr(value)


@pytest.mark.parametrize(("inputs", "width"), [(4096, 1024), (896, 896), (4096, 28672), (14336, 4096)])
def test_powers_of_two_meet_every_constant_that_other_batch_sizes_do(inputs, width):
    empty, seen = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta"), set()
    weight, a, b = empty(width, inputs), [empty(8, 16, inputs)], [empty(8, width, 16)]

    def serve(sizes):
        for rows, blend in itertools.product(sizes, (None, 0, 2)):
            shape = layout.length(rows, 8) if blend is None else layout.weighted_shape(rows, 0, blend, 8)
            prepare_on_triton("linear", empty(rows, inputs), weight, a, b, empty(shape, dtype=torch.int32))
        return len(seen)

    def record(kernel, *args, grid, warmup, **options):
        seen.add((kernel.__name__, *constants_of(args), *options.items()))

    with (
        mock.patch.object(triton.JITFunction, "run", record),
        patched(device, "target_of", return_value=GPUS["sm90"][1]),
    ):
        assert 0 < serve(1 << power for power in range(13)) == serve([*range(1, 301), *range(301, 4096, 37)])
