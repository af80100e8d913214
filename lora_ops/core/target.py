"""What a GPU offers the kernels."""

from typing import NamedTuple


class Target(NamedTuple):
    """A GPU's sizes, and a flag for each feature that some kernel uses if it may."""

    multiprocessors: int
    shared_memory: int  # bytes for one program
    has_tma: bool = False  # the tensor memory accelerator, which copies whole tiles
    has_dependent_launch: bool = False  # a kernel may start before the one ahead of it has ended
    has_wgmma: bool = False  # Hopper's asynchronous MMA, for which the Gluon kernels are written
    has_fp8_mma: bool = False  # an MMA of two E4M3 operands
    name: str = ""  # as PyTorch gives it, such as "NVIDIA H200"
    architecture: str = ""  # such as "sm90" or "gfx942"
    has_async_copy: bool = False  # `cp.async`, by which a GEMM loads ahead without TMA: Ampere and later
