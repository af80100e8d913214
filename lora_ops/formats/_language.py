"""Triton's language for the formats' decoders. The formats also serve installations without Triton."""

import importlib.util
from typing import Any

jit: Any
constexpr_function: Any
tl: Any

if importlib.util.find_spec("triton"):
    import triton
    import triton.language

    jit, constexpr_function, tl = triton.jit, triton.constexpr_function, triton.language
else:
    jit, constexpr_function, tl = staticmethod, staticmethod, None
