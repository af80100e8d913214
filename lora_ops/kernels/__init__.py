"""The Triton kernels, and the strategies that launch them. docs/kernels.md says how they work and why."""
