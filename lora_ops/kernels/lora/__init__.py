"""The adapters by themselves: shrink, expand, and the epilogue that every Triton GEMM ends with."""
