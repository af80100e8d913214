"""Prints what `explain` says on an H200, and which LORA_OPS_* variables are read on the way.

A process reads the GPU's properties and the tables once, so this runs in one of its own. It needs no GPU:
it stands in for PyTorch's and Triton's view of the device, and patches nothing in lora-ops.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import lora_ops

H200 = SimpleNamespace(
    name="NVIDIA H200", major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=232448
)


def _empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def _dense(name, rows, in_features=64, out_features=(64, 32), **scalars):
    a, b = [_empty(2, 16, in_features) for _ in out_features], [_empty(2, n, 16) for n in out_features]
    adapters, routing = lora_ops.Adapters(a, b), lora_ops.route(torch.zeros(rows, dtype=torch.int32), 2)
    x, y = _empty(rows, in_features), _empty(rows, sum(out_features))
    if scalars:
        return lambda: torch.ops.lora.add_lora(y, x, a, b, routing, **scalars)
    first = {
        "linear": (x, _empty(sum(out_features), in_features)),
        "add_lora_": (y, x),
        "shrink": (x,),
        "expand_": (y, torch.empty(len(a), rows, 16)),
    }
    return lambda: getattr(lora_ops, name)(*first[name], adapters, routing)


def _experts(tokens, *x_shape):
    adapters = lora_ops.Adapters([_empty(2, 4, 16, 64)], [_empty(2, 4, 32, 16)])
    ids = torch.zeros(tokens, 2, dtype=torch.int32)
    routing, x, y = lora_ops.route_moe(ids[:, 0], ids, 2, 4), _empty(tokens, *x_shape), _empty(tokens, 2, 32)
    return lambda: lora_ops.add_moe_lora_(y, x, adapters, routing)


def _fp8(rows, scale_shape):
    adapters = lora_ops.Adapters([_empty(2, 16, 256)], [_empty(2, 256, 16)])
    routing, x = lora_ops.route(torch.zeros(rows, dtype=torch.int32), 2), _empty(rows, 256)
    weight, scale = torch.empty(256, 256, dtype=torch.float8_e4m3fn), torch.ones(scale_shape)
    return lambda: lora_ops.linear(x, weight, adapters, routing, weight_scale=scale)


def _packed(format, *shape):
    codes, scales = torch.zeros(shape, dtype=torch.uint8), torch.ones(*shape[:-1], 1, dtype=torch.bfloat16)
    return lora_ops.pack_weight(codes, scales, format=format)


def _four_bit(rows, format):
    adapters = lora_ops.Adapters([_empty(2, 16, 256)], [_empty(2, 256, 16)])
    routing, x = lora_ops.route(torch.zeros(rows, dtype=torch.int32), 2), _empty(rows, 256)
    weight = _packed(format, 256, 256)
    return lambda: lora_ops.linear(x, weight, adapters, routing)


def _expert_layer(tokens, weight=_empty):
    adapters13 = lora_ops.Adapters([_empty(2, 4, 16, 64)] * 2, [_empty(2, 4, 32, 16)] * 2)
    adapters2 = lora_ops.Adapters([_empty(2, 4, 16, 32)], [_empty(2, 4, 64, 16)])
    x, w13, w2 = _empty(tokens, 64), weight(4, 64, 64), weight(4, 64, 32)
    ids, weights = torch.zeros(tokens, 2, dtype=torch.int32), torch.ones(tokens, 2)
    return lambda: lora_ops.moe(x, w13, w2, adapters13, adapters2, ids[:, 0], ids, weights)


def _calls():
    """0.1.0's table has the first calls' layers. 0.2.0's adds "persistent" to "moe", and 0.3.0's the rest."""
    return {
        **{
            f"{name}, {rows} rows": _dense(name, rows) for name in ("linear", "add_lora_") for rows in (9, 32)
        },
        "shrink": _dense("shrink", 16),
        "expand_": _dense("expand_", 16),
        **{f"w13, {tokens} tokens": _experts(tokens, 64) for tokens in (4, 8)},
        **{f"w2, {tokens} tokens": _experts(tokens, 2, 64) for tokens in (4, 8)},
        "scalars": _dense("add_lora_", 16, expand_num_warps=16),
        "shipped table": _dense("shrink", 16, 4096, (4096, 1024, 1024)),
        "no table": _dense("shrink", 16, 48),
        "no rows": _dense("add_lora_", 0),
        "persistent": _dense("linear", 512),
        "fp8": _fp8(16, (256, 1)),
        "fp8_block": _fp8(512, (2, 2)),
        "moe": _expert_layer(8),
        "int4": _four_bit(16, "int4"),
        "nf4": _four_bit(256, "nf4"),
        "bnb_fp4": _four_bit(512, "bnb_fp4"),
        "moe, fp4": _expert_layer(8, functools.partial(_packed, "fp4")),
    }


def _main():
    import triton

    calls, driver = _calls(), mock.MagicMock()
    driver.utils.get_device_properties.return_value = {"max_shared_mem": H200.shared_memory_per_block_optin}
    environ = type(os.environ)
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=H200),
        mock.patch.object(torch.version, "hip", None),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(environ, "__getitem__", autospec=True, side_effect=environ.__getitem__) as read,
    ):
        steps = {name: lora_ops.explain(call) for name, call in calls.items()}
    steps["cpu"] = lora_ops.explain(calls["shrink"])
    for step in (step for call_steps in steps.values() for step in call_steps if step["file"]):
        step["file"] = Path(step["file"]).name
    variables = {call.args[1] for call in read.call_args_list if call.args[1].startswith("LORA_OPS_")}
    print(json.dumps({"steps": steps, "variables": sorted(variables)}))


def explained(table_folder):
    environment = os.environ | {"LORA_OPS_TUNED_CONFIG_FOLDER": str(table_folder)}
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, cwd=root, env=environment))


if __name__ == "__main__":
    _main()
