"""Workloads and timing, for the demo and the benchmarks."""
