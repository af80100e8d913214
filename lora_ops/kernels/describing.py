"""The kernels that an op would run, for `lora_ops.explain`."""

from typing import Any

from lora_ops.kernels import device, plans
from lora_ops.kernels.calls import call_of, op_of_linear
from lora_ops.ops.batch import batch_of
from lora_ops.ops.views import as_rows
from lora_ops.tuning import lookup
from lora_ops.tuning.configs import Config, Method, Op
from lora_ops.tuning.folders import Source, kernels_of


def describe(name: str, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """For an op that has tuning scalars, with its checked arguments by name."""
    x, a, b = arguments.get("x"), arguments.get("a", []), arguments.get("b", [])
    batch = batch_of(arguments["routing"], [*a, *b], None, None)
    call = call_of(_op(name, arguments), batch, x, a, b)
    width = sum(call.shape.widths)
    if batch.rows == 0 or (b and width == 0):
        return []
    shrink, expand = (
        Config(*(arguments.get(f"{kernel}_{field}", 0) for field in Config._fields))
        for kernel in ("shrink", "expand")
    )
    plan, sources = lookup.choose(call, device.target_of(batch.routing.device), shrink, expand)

    kernels = kernels_of(call.op)
    tiles = {"shrink": plan.shrink, "expand": plan.expand, "chain": plan.joint, "base": plan.joint}
    if plan.method is Method.PROJECTED:
        kernels = ("base", *kernels)
        tiles["shrink"] = plan.shrink._replace(num_warps=plan.joint.num_warps)
    elif plan.method is Method.CHAINED and not _writes_over_x(arguments, width):
        kernels = ("chain",)
    steps = [_step(kernel, tiles[kernel], sources[kernel]) for kernel in kernels]
    if name == "linear" and plan.method is not Method.PROJECTED:
        steps.insert(0, {"kernel": "pytorch", "tiles": {}, "source": None, "file": None, "key": None})
    return steps


def _op(name: str, arguments: dict[str, Any]) -> Op:
    adds = arguments.get("add_inputs", True)
    if name == "linear":
        return op_of_linear(as_rows(arguments["x"]), arguments["weight"])
    if name == "shrink":
        return Op.SHRINK
    if name == "expand":
        return Op.EXPAND if adds else Op.EXPAND_WRITE
    return Op.ADD if adds else Op.WRITE


def _writes_over_x(arguments: dict[str, Any], width: int) -> bool:
    if "y" not in arguments:
        return False
    columns = arguments["y"].narrow(-1, arguments.get("offset", 0), width)
    return plans.may_overlap(as_rows(arguments["x"]), as_rows(columns))


def _step(kernel: str, tiles: Config, source: Source) -> dict[str, Any]:
    return {
        "kernel": kernel,
        "tiles": {field: value for field, value in tiles._asdict().items() if value},
        "source": source.kind,
        "file": str(source.path) if source.path else None,
        "key": source.key or None,
    }
