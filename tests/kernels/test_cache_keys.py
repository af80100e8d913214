"""A kernel has one key in Triton's cache, whichever kernels the process met before it."""

import json
import subprocess
import sys

PRINT_KEYS = """
import importlib, json, pkgutil, sys
import lora_ops.kernels
from lora_ops import _compat

kernels = {}
for module in pkgutil.walk_packages(lora_ops.kernels.__path__, "lora_ops.kernels."):
    for name, value in vars(importlib.import_module(module.name)).items():
        if name.endswith("_kernel") and hasattr(value, "fn"):
            kernels[name] = value
keys = {}
for name in sorted(kernels)[:: int(sys.argv[1])]:
    _compat.settle_cache_keys(kernels[name])
    keys[name] = kernels[name].cache_key
print(json.dumps(keys))
"""


def test_the_order_of_first_calls_changes_no_key():
    forwards, backwards = (
        json.loads(subprocess.check_output([sys.executable, "-c", PRINT_KEYS, step])) for step in ("1", "-1")
    )
    assert "persistent_gemm_kernel" in forwards
    assert forwards == backwards
