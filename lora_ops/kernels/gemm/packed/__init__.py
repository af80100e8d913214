"""`linear` over a 4-bit weight on Hopper, for batches whose arithmetic counts: a warp-specialised GEMM."""
