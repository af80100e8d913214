"""Triton's language for the formats' decoders. The formats also serve installations without Triton."""

import importlib.util
from typing import Any

jit: Any
tl: Any

if importlib.util.find_spec("triton"):
    import triton
    import triton.language

    jit, tl = triton.jit, triton.language
else:
    jit, tl = staticmethod, None
