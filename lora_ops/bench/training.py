"""`lora-ops bench --suite training`: forward plus backward of a block's linear layers, on a frozen base.

PEFT has seven layers, one for each slice. lora-ops runs both those, as the pool does, and the four that
result when q, k and v, and gate and up, are fused.
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import lora_ops
from lora_ops.bench import results, sweeping, timing, workload
from lora_ops.bench.cases import Case
from lora_ops.bench.dense import CPU_BLOCK
from lora_ops.bench.workload import LLAMA_3_8B_BLOCK, Layer, WrongRowError

VERSION = 1

_GPU_SIZE = LLAMA_3_8B_BLOCK, Case(8192, "runs")
_CPU_SIZE = CPU_BLOCK, Case(512, "runs")
_SCALING = 2
_STEPS = 4  # are queued before each wait, so that the host can run ahead as it does in a whole model
_CHECKED_ROWS = 64
_PEFT = "PEFT"

Record = dict[str, Any]


class _Part(NamedTuple):
    """A layer, with the gradient of its result. Layers that share an input have the same x."""

    x: Tensor
    layer: Layer
    d_y: Tensor


class _Entrant(NamedTuple):
    name: str
    parts: Sequence[_Part]
    forward: Callable[[], Sequence[Tensor]]
    factors: Sequence[Tensor] = ()  # that it trains: layer by layer, each slice's A and then each one's B
    slots: Tensor | None = None

    @property
    def inputs(self) -> list[Tensor]:
        return list(dict.fromkeys(part.x for part in self.parts))

    def step(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The results, and the gradients of the inputs and then of the factors."""
        x, inputs = self.parts[0].x, self.inputs
        is_mixed = any(factor.dtype != x.dtype for factor in self.factors)
        with torch.autocast(x.device.type, x.dtype if is_mixed else None, enabled=is_mixed):
            ys = self.forward()
        return ys, torch.autograd.grad(ys, [*inputs, *self.factors], [part.d_y for part in self.parts])


def _random_parts(block: workload.BlockShape, case: Case, like: Tensor) -> list[_Part]:
    parts = []
    for inputs, widths in block:
        adapters = workload.random_adapters(inputs, widths, case.ranks, case.rank, like)
        adapters = adapters._replace(scaling=like.new_full((case.num_slots,), _SCALING, dtype=torch.float32))
        layer = Layer(workload.random_weight((sum(widths), inputs), like), adapters)
        x, d_y = (workload.random_input((case.rows, size), like) for size in (inputs, sum(widths)))
        parts.append(_Part(x.requires_grad_(), layer, d_y))
    return parts


def _unfused(parts: Sequence[_Part]) -> Iterator[_Part]:
    for x, (weight, adapters), d_y in parts:
        widths = [factor.shape[1] for factor in adapters.b]
        for a, b, rows, columns in zip(
            *adapters[:2], weight.split(widths), d_y.split(widths, 1), strict=True
        ):
            yield _Part(x, Layer(rows, adapters._replace(a=[a], b=[b])), columns.contiguous())


def _base(parts: Sequence[_Part]) -> _Entrant:
    return _Entrant("base", parts, lambda: [F.linear(part.x, part.layer.weight) for part in parts])


def _ours(parts: Sequence[_Part], slots: Tensor, dtype: torch.dtype) -> _Entrant:
    calls, factors = [], []
    for x, (weight, adapters), _ in parts:
        a, b = ([factor.to(dtype, copy=True).requires_grad_() for factor in own] for own in adapters[:2])
        calls.append(functools.partial(lora_ops.linear, x, weight, adapters._replace(a=a, b=b)))
        factors += a + b
    num_slots = len(factors[0])

    def forward() -> list[Tensor]:
        routing = lora_ops.route(slots, num_slots)
        return [call(routing) for call in calls]

    return _Entrant("lora-ops", parts, forward, factors, slots)


class _Block(torch.nn.Module):
    def __init__(self, parts: Sequence[_Part]) -> None:
        super().__init__()
        inputs = list(dict.fromkeys(part.x for part in parts))
        self.sources = [[x is part.x for x in inputs].index(True) for part in parts]
        self.layers = torch.nn.ModuleList()
        for _, (weight, _), _ in parts:
            layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)
            self.layers.append(layer)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [layer(inputs[source]) for layer, source in zip(self.layers, self.sources, strict=True)]


def _peft(parts: Sequence[_Part], slots: Tensor, dtype: torch.dtype, is_compiled: bool) -> _Entrant:
    """With the adapter of slot 0 on every row."""
    peft = importlib.import_module("peft")
    block: Any = _Block(parts)
    rank = parts[0].layer.adapters.a[0].shape[1]
    config = peft.LoraConfig(r=rank, lora_alpha=_SCALING * rank, target_modules=r"layers\.\d+")
    peft.get_peft_model(block, config, autocast_adapter_dtype=dtype == torch.float32)
    factors = [own["default"].weight for layer in block.layers for own in (layer.lora_A, layer.lora_B)]
    values = [own[0][0] for part in parts for own in part.layer.adapters[:2]]
    for factor, value in zip(factors, values, strict=True):
        factor.detach().copy_(value)
    module = torch.compile(block, dynamic=False) if is_compiled else block
    forward = functools.partial(module, *dict.fromkeys(part.x for part in parts))
    return _Entrant(_PEFT + ", compiled" * is_compiled, parts, forward, factors, torch.zeros_like(slots))


def _checked_error(entrant: _Entrant, slots: Tensor) -> float:
    """The worst relative error against float64: of some rows of y and of x's gradient, and of every rank."""
    ys, gradients = entrant.step()
    inputs, rows, errors = entrant.inputs, workload.sampled_rows(slots, _CHECKED_ROWS), []
    d_factors = iter(gradients[len(inputs) :])
    d_x = {x: torch.zeros_like(x[rows], dtype=torch.float64) for x in inputs}
    with torch.no_grad():
        for (x, (weight, (a, b, _, _)), d_y), y in zip(entrant.parts, ys, strict=True):
            exact_y = x[rows].double() @ weight.double().T
            d_x[x] += d_y[rows].double() @ weight.double()
            # PEFT's factors have no dimension of slots.
            d_a, d_b = ([next(d_factors).view(-1, *own.shape[1:]) for own in both] for both in (a, b))
            widths = [factor.shape[1] for factor in b]
            for slot in slots.unique().tolist():
                is_own, is_sampled = slots == slot, slots[rows] == slot
                own_x, own_d_y = x[is_own].double(), d_y[is_own].double().split(widths, 1)
                for s, columns in enumerate(exact_y.split(widths, 1)):
                    own_a, own_b = a[s][slot].double(), _SCALING * b[s][slot].double()
                    columns[is_sampled] += x[rows[is_sampled]].double() @ own_a.T @ own_b.T
                    d_hidden = own_d_y[s] @ own_b
                    d_x[x][is_sampled] += d_hidden[torch.isin(is_own.nonzero()[:, 0], rows)] @ own_a
                    pairs = (
                        (d_a[s][slot], d_hidden.T @ own_x),
                        (d_b[s][slot].T, _SCALING * own_a @ own_x.T @ own_d_y[s]),
                    )
                    errors += [workload.row_error(found.to(x.dtype), exact) for found, exact in pairs]
            errors.append(workload.row_error(y[rows], exact_y))
        errors += [
            workload.row_error(found[rows], d_x[x]) for x, found in zip(inputs, gradients, strict=False)
        ]
    return max(errors)


def _peak_bytes(entrant: _Entrant) -> int:
    """Beyond the weights, the inputs and the results' gradients, which are there before the step."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    entrant.step()
    return torch.cuda.max_memory_allocated() - before


def _steps(entrant: _Entrant) -> None:
    for _ in range(_STEPS):
        entrant.step()


def _measure(entrants: Sequence[_Entrant], device: torch.device) -> list[Record]:
    """A wrong value of ours ends the run. PEFT may fail, as its compiler does without a toolchain."""
    records, steps = [], {}
    for index, entrant in enumerate(entrants):
        dtype = str(entrant.factors[0].dtype).removeprefix("torch.") if entrant.factors else None
        record: Record = {"entrant": entrant.name, "layers": len(entrant.parts), "adapter_dtype": dtype}
        records.append(record)
        try:
            if entrant.slots is not None:
                record["error"] = _checked_error(entrant, entrant.slots)
        except Exception as error:
            if entrant.name.startswith(_PEFT):
                record |= {"status": "failed", "note": f"{type(error).__name__}: {error}".splitlines()[0]}
                continue
            if isinstance(error, WrongRowError):
                raise WrongRowError(f"wrong values or gradients from {entrant.name}: {error}") from None
            raise
        steps[str(index)] = functools.partial(_steps, entrant)
    times = timing.eager_times(steps, device)
    host_times = timing.host_times(steps, rounds=5) if device.type == "cuda" else {}
    for key, us in times.items():
        records[int(key)] |= {"status": "ok", "us": us / _STEPS}
    for key, us in host_times.items():
        records[int(key)] |= {"host_us": us / _STEPS, "peak_bytes": _peak_bytes(entrants[int(key)])}
    eager = {own["adapter_dtype"]: own["us"] for own in records if own["entrant"] == _PEFT and "us" in own}
    for record in records:
        if "us" in record and record["adapter_dtype"] in eager:
            record["speed_over_peft"] = eager[record["adapter_dtype"]] / record["us"]
    return records


def _print(records: Sequence[Record], base_dtype: str) -> None:
    columns = {
        "us": ("ms", 1e-3, 2),
        "speed_over_peft": ("x PEFT", 1, 3),
        "peak_bytes": ("peak MB", 1e-6, 0),
        "host_us": ("host ms", 1e-3, 2),
    }
    shown = {key: column for key, column in columns.items() if any(key in record for record in records)}
    print(f"{'':16}{'layers':8}{'adapters':20}", *(f"{title:>8}" for title, _, _ in shown.values()))
    for record in records:
        dtype = record["adapter_dtype"] or ""
        cells = [
            f"{record[key] * unit:8.{digits}f}" if key in record else " " * 8
            for key, (_, unit, digits) in shown.items()
        ]
        print(
            f"{record['entrant']:16}{record['layers']:<8}"
            f"{dtype + ', autocast' * (dtype not in ('', base_dtype)):20}",
            *(cells if record["status"] == "ok" else [f"failed: {record['note']}"]),
        )


def run(options: argparse.Namespace, path: Path) -> None:
    like = sweeping.usual_like()
    block, case = _GPU_SIZE if like.is_cuda else _CPU_SIZE
    machine, has_peft = results.machine_of(like, "peft"), importlib.util.find_spec("peft") is not None
    saved = {"version": VERSION, "machine": machine, "block": block, "case": case._asdict()}
    title = "a Llama-3-8B block" if like.is_cuda else "a scaled-down Llama block"
    print(f"\nForward and backward of the linear layers of {title}; {results.describe(saved)}")
    peer = f"PEFT {machine['peft']} has one adapter on every row" if has_peft else "PEFT is not installed"
    print(f"{case.name}; {peer}", flush=True)

    torch.manual_seed(0)
    fused, slots = _random_parts(block, case, like), case.slots(like.device)
    unfused = list(_unfused(fused))
    entrants = [_base(unfused), _base(fused)]
    for dtype in dict.fromkeys([like.dtype, torch.float32]):
        entrants += [_ours(unfused, slots, dtype), _ours(fused, slots, dtype)]
        entrants += [_peft(unfused, slots, dtype, is_compiled) for is_compiled in (False, True) if has_peft]
    records = _measure(entrants, like.device)
    _print(records, machine["dtype"])
    results.write(saved | {"records": records}, path)
