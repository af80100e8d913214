"""The kernels that build a routing, whose layout is in fake_impls/layout.py."""
