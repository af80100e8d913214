"""Builds a routing, whose layout is in fake_impls/layout.py, and reads it inside other kernels."""
