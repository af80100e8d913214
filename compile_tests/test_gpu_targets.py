"""Every kernel compiles for every supported GPU, with the tiles that the rules give it there."""

import importlib
import pkgutil

import pytest
import torch

from compile_tests.ops import OPS, overload
from fake_impls import layout

triton = pytest.importorskip("triton")

from lora_ops import kernels  # noqa: E402
from tests.support.ahead_of_time import GPUS, compiling_for  # noqa: E402


def launch(name, rows, inputs, widths, rank, dtype=torch.bfloat16):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    values = {
        "slots": empty(rows, dtype=torch.int64),
        "num_slots": 8,
        "routing": empty(layout.length(rows, 8), dtype=torch.int32),
        "x": empty(rows, inputs),
        "y": empty(rows, sum(widths)),
        "hidden": empty(len(widths), rows, rank, dtype=torch.float32),
        "weight": empty(sum(widths), inputs),
        "a": [empty(8, rank, inputs) for _ in widths],
        "b": [empty(8, width, rank) for width in widths],
        "scaling": empty(8, dtype=torch.float32),
        "ranks": empty(8, dtype=torch.int32),
    }
    names = [argument.name for argument in overload(name)._schema.arguments]
    getattr(kernels, name)(**{name: values[name] for name in names if name in values})


def all_kernels():
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.iter_modules(kernels.__path__, "lora_ops.kernels.")
    ]
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}


@pytest.mark.parametrize("gpu", GPUS)
def test_every_kernel_compiles_and_fits(gpu):
    # Only Hopper is given the fused launch, but it has to stay portable for the day another GPU is.
    with compiling_for(gpu, has_tma=True) as compiled:
        for name in OPS:
            launch(name, 32, 4096, [4096, 1024], 16)
        launch("linear", 128, 4096, [14336, 14336], 64, torch.float16)
        launch("linear", 8192, 4096, [4096, 1024, 1024], 512)
        launch("linear", 8192, 4096, [4096], 64, torch.float32)
    assert {kernel.name for kernel in compiled} == all_kernels()
    for kernel in compiled:
        assert kernel.metadata.shared <= GPUS[gpu][1].shared_memory, kernel.name


@pytest.mark.parametrize(("rows", "rank"), [(32, 8), (8192, 64)])
def test_aligned_layers_are_read_in_vectors(rows, rank):
    """A lost alignment costs several times the speed, and no test of values sees it."""
    with compiling_for("sm90") as compiled:
        launch("linear", rows, 4096, [4096, 1024, 1024], rank)
    assert len(compiled) == 2
    for kernel in compiled:
        assert "griddepcontrol.wait" in kernel.asm["ptx"]
        assert "ld.global.b16" not in kernel.asm["ptx"], kernel.name
