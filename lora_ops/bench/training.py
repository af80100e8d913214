"""`lora-ops bench --suite training`: forward plus backward of a block's linear layers, on a frozen base.

PEFT has seven layers, one for each slice. lora-ops runs both those, as the pool does, and the four that
result when q, k and v, and gate and up, are fused. Both libraries run once more with dropout.
"""

import argparse
import functools
import importlib.util
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import lora_ops
from fake_impls import mask
from lora_ops.bench import results, workload
from lora_ops.bench.cases import Case
from lora_ops.bench.driver import Benchmark, Implementation, Suite, Variant
from lora_ops.bench.results import Json
from lora_ops.bench.workload import BLOCK_SHAPES, DEFAULT_MODEL, DenseLayer
from lora_ops.core.operands import Dropout
from lora_ops.measure import timing
from lora_ops.measure.accuracy import row_error
from lora_ops.measure.memory import allocated_by
from lora_ops.measure.random_tensors import random_input, random_weight
from lora_ops.torch_backend.dropout import drop_

_GPU_SIZE = BLOCK_SHAPES[DEFAULT_MODEL], Case(8192, "runs")
_CPU_SIZE = workload.scaled_down(BLOCK_SHAPES[DEFAULT_MODEL]), Case(512, "runs")
_SCALING = 2
_DROPOUT = 0.05
_STEPS = 4  # are queued before each wait, so that the host can run ahead as it does in a whole model
_CHECKED_ROWS = 64
_REFERENCE_ROWS = 1024  # at a time, since they are in float64
_PEFT = "PEFT"
_RECORD_NAME = "{implementation} with {layers} layers, adapters in {adapter_dtype} and dropout {dropout}"


class _TrainedLayer(NamedTuple):
    """A layer, with the gradient of its result. Layers that share an input have the same x."""

    x: Tensor
    layer: DenseLayer
    d_y: Tensor


def _inputs(parts: Sequence[_TrainedLayer]) -> list[Tensor]:
    return list(dict.fromkeys(part.x for part in parts))


class _Trainer(NamedTuple):
    """One implementation's forward and backward pass over a block."""

    parts: Sequence[_TrainedLayer]
    forward: Callable[[], Sequence[Tensor]]
    trained: Sequence[Tensor] = ()  # layer by layer, each slice's A and then each one's B
    slots: Tensor | None = None  # None if it cannot be checked
    dropout: Tensor | None = None

    def step(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The results, and the gradients of the inputs and then of the LoRA weights."""
        x, inputs = self.parts[0].x, _inputs(self.parts)
        is_mixed = any(weight.dtype != x.dtype for weight in self.trained)
        with torch.autocast(x.device.type, x.dtype if is_mixed else None, enabled=is_mixed):
            ys = self.forward()
        return ys, torch.autograd.grad(ys, [*inputs, *self.trained], [part.d_y for part in self.parts])

    def steps(self) -> None:
        for _ in range(_STEPS):
            self.step()

    def _next_mask(self, x: Tensor, slots: Tensor) -> Tensor:
        """What dropout multiplies x with in the next call."""
        if self.dropout is None:
            return x.new_ones((len(x), 1))
        seed = torch.randint(2**31 - 1, (mask.SEED_WORDS,), dtype=torch.int32, device=x.device)
        ones, rows = torch.ones_like(x, dtype=torch.float32), torch.arange(len(x), device=x.device)
        return drop_(ones[:, None], rows[:, None], slots, Dropout(self.dropout, seed))[:, 0]

    def checked_error(self) -> float | None:
        """Checks some rows of y and of x's gradient, and A's and B's gradients. Returns the worst error."""
        if (slots := self.slots) is None:
            return None
        torch.manual_seed(0)
        (ys, gradients), rows, used = self.step(), workload.sampled_rows(slots, _CHECKED_ROWS), slots.unique()
        exact_x: dict[Tensor, Any] = {
            x: x.detach()[rows].double().requires_grad_() for x in _inputs(self.parts)
        }
        d_trained, pairs = iter(gradients[len(exact_x) :]), []
        torch.manual_seed(0)
        for (x, (weight, adapters, *_), d_y), y in zip(self.parts, ys, strict=True):
            exact, factors = _trainable(adapters, torch.float64), self._next_mask(x, slots)
            exact_y = F.linear(exact_x[x], weight.double()) + _exact_delta(
                exact_x[x] * factors[rows], adapters, slots[rows]
            )
            exact_y.backward(d_y[rows].double())
            pairs.append((y.detach()[rows], exact_y.detach()))
            for chunk in torch.arange(len(x), device=x.device).split(_REFERENCE_ROWS):
                _exact_delta(x.detach()[chunk] * factors[chunk], exact, slots[chunk]).backward(
                    d_y[chunk].double()
                )
            for index, leaf in enumerate((*exact.a, *exact.b)):
                # PEFT's weights have no dimension of slots.
                found, wanted = next(d_trained).view(-1, *leaf.shape[1:])[used].to(x.dtype), leaf.grad[used]
                pairs.append((found, wanted) if index < len(exact.a) else (found.mT, wanted.mT))
        pairs += [(found[rows], x.grad) for found, x in zip(gradients, exact_x.values(), strict=False)]
        return max(row_error(*pair) for pair in pairs)


def _exact_delta(x: Tensor, adapters: lora_ops.Adapters, slots: Tensor) -> Tensor:
    """Returns the adapters' part of y in float64, with gradients. Every row needs an adapter of full rank."""
    scales = _SCALING * F.one_hot(slots.long(), len(adapters.a[0]))[..., None]
    hidden = [scales * torch.einsum("tk,lrk->tlr", x.double(), a.double()) for a in adapters.a]
    parts = zip(hidden, adapters.b, strict=True)
    return torch.cat([torch.einsum("tlr,lnr->tn", h, b.double()) for h, b in parts], 1)


def _trainable(adapters: lora_ops.Adapters, dtype: torch.dtype) -> Any:
    a, b = ([w.to(dtype, copy=True).requires_grad_() for w in slices] for slices in adapters[:2])
    return adapters._replace(a=a, b=b)


def _random_part(in_features: int, slices: Sequence[int], case: Case, like: Tensor) -> _TrainedLayer:
    adapters = workload.random_adapters(in_features, slices, case.ranks, case.rank, like)
    adapters = adapters._replace(scaling=like.new_full((case.num_slots,), _SCALING, dtype=torch.float32))
    layer = DenseLayer(random_weight((sum(slices), in_features), like), adapters)
    x, d_y = (random_input((case.rows, size), like) for size in (in_features, sum(slices)))
    return _TrainedLayer(x.requires_grad_(), layer, d_y)


def _unfused(parts: Sequence[_TrainedLayer]) -> Iterator[_TrainedLayer]:
    for x, layer, d_y in parts:
        (weight, adapters, *_), sizes = layer, layer.out_features
        for a, b, rows, columns in zip(*adapters[:2], weight.split(sizes), d_y.split(sizes, 1), strict=True):
            yield _TrainedLayer(x, DenseLayer(rows, adapters._replace(a=[a], b=[b])), columns.contiguous())


def _base(parts: Sequence[_TrainedLayer], slots: Tensor, dtype: None, p: float) -> _Trainer:
    return _Trainer(parts, lambda: [F.linear(part.x, part.layer.weight) for part in parts])


def _ours(parts: Sequence[_TrainedLayer], slots: Tensor, dtype: torch.dtype, p: float) -> _Trainer:
    calls = [(x, weight, _trainable(adapters, dtype)) for x, (weight, adapters, *_), _ in parts]
    num_slots = parts[0].layer.num_slots
    dropout = torch.full((num_slots,), p, dtype=torch.float32, device=slots.device) if p else None

    def forward() -> list[Tensor]:
        routing = lora_ops.route(slots, num_slots)
        return [lora_ops.linear(*call, routing, dropout=dropout) for call in calls]

    trained = [weight for *_, adapters in calls for weight in adapters.a + adapters.b]
    return _Trainer(parts, forward, trained, slots, dropout)


class _PlainBlock(torch.nn.Module):
    def __init__(self, parts: Sequence[_TrainedLayer]) -> None:
        super().__init__()
        self.sources = [[x is part.x for x in _inputs(parts)].index(True) for part in parts]
        self.layers = torch.nn.ModuleList()
        for _, (weight, *_), _ in parts:
            layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)
            self.layers.append(layer)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [layer(inputs[source]) for layer, source in zip(self.layers, self.sources, strict=True)]


def _peft(
    parts: Sequence[_TrainedLayer], slots: Tensor, dtype: torch.dtype, p: float, is_compiled: bool = False
) -> _Trainer:
    """Trains slot 0's adapter on every row. PEFT's masks are unknown, so with dropout it is not checked."""
    peft = importlib.import_module("peft")
    block: Any = _PlainBlock(parts)
    rank = parts[0].layer.adapters.a[0].shape[1]
    config = peft.LoraConfig(
        r=rank, lora_alpha=_SCALING * rank, lora_dropout=p, target_modules=r"layers\.\d+"
    )
    peft.get_peft_model(block, config, autocast_adapter_dtype=dtype == torch.float32)
    trained = [half["default"].weight for layer in block.layers for half in (layer.lora_A, layer.lora_B)]
    values = [slices[0][0] for part in parts for slices in part.layer.adapters[:2]]
    for parameter, value in zip(trained, values, strict=True):
        parameter.detach().copy_(value)
    module = torch.compile(block, dynamic=False) if is_compiled else block
    return _Trainer(
        parts, functools.partial(module, *_inputs(parts)), trained, None if p else torch.zeros_like(slots)
    )


_TRAINERS: dict[str, Callable[..., _Trainer]] = {
    "base": _base,
    "lora-ops": _ours,
    _PEFT: _peft,
    f"{_PEFT}, compiled": functools.partial(_peft, is_compiled=True),
}


def _name_of(dtype: torch.dtype | None) -> str | None:
    return str(dtype).removeprefix("torch.") if dtype else None


def _print(records: Sequence[Json], base_dtype: str | None) -> None:
    columns = {
        "us": ("ms", 1e-3, 2),
        "speed_over_peft": ("x PEFT", 1, 3),
        "peak_bytes": ("peak MB", 1e-6, 0),
        "host_us": ("host ms", 1e-3, 2),
    }
    shown = {key: column for key, column in columns.items() if any(key in record for record in records)}
    print(f"{'':16}{'layers':8}{'adapters':24}", *(f"{title:>8}" for title, _, _ in shown.values()))
    for record in records:
        dtype = record["adapter_dtype"] or ""
        cells = [
            f"{record[key] * unit:8.{digits}f}" if key in record else " " * 8
            for key, (_, unit, digits) in shown.items()
        ]
        dtype += ", autocast" * (dtype not in ("", base_dtype))
        dtype += f", dropout {record['dropout']}" * bool(record["dropout"])
        print(
            f"{record['implementation']:16}{record['layers']:<8}{dtype:24}",
            *(cells if record["status"] == "ok" else [f"failed: {record['note']}"]),
        )


class Training(Suite):
    is_inference = False

    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        self._block, case = _GPU_SIZE if like.is_cuda else _CPU_SIZE
        self.cases, self.records, self._like = [case], [], like
        machine, self._has_peft = results.machine_of(like, "peft"), bool(importlib.util.find_spec("peft"))
        saved.update(machine=machine, block=self._block, case=case._asdict(), records=self.records)
        title = "a Llama-3-8B block" if like.is_cuda else "a scaled-down Llama block"
        print(f"\nForward and backward of the linear layers of {title}; {results.describe(machine)}")
        peer = f"{machine['peft']} has one adapter on every row" if self._has_peft else "is not installed"
        print(f"{case.name}; PEFT {peer}", flush=True)

    def _trainers(self, case: Case) -> Iterator[tuple[Json, _Trainer]]:
        """Yields each trainer, after the fields that name it in its record."""
        fused = [_random_part(*shape, case, self._like) for shape in self._block]
        unfused, slots = list(_unfused(fused)), case.slots(self._like.device)
        adapted = [("lora-ops", unfused), ("lora-ops", fused)]
        adapted += [(name, unfused) for name in _TRAINERS if name.startswith(_PEFT) and self._has_peft]
        base_dtype = self._like.dtype
        for dtype, p in dict.fromkeys(
            [(None, 0.0), (base_dtype, 0.0), (torch.float32, 0.0), (base_dtype, _DROPOUT)]
        ):
            for name, parts in adapted if dtype else [("base", unfused), ("base", fused)]:
                record = {
                    "implementation": name,
                    "layers": len(parts),
                    "adapter_dtype": _name_of(dtype),
                    "dropout": p,
                }
                yield record, _TRAINERS[name](parts, slots, dtype, p)

    def measure(self, case: Case) -> list[Json]:
        """A failure of PEFT is a result: compiling it needs a toolchain that may be missing."""
        records, trainers, implementations = {}, {}, {}
        for record, trainer in self._trainers(case):
            name = _RECORD_NAME.format(**record)
            records[name], trainers[name] = record, trainer
            prepare = functools.partial(Variant, trainer.steps, trainer.checked_error)
            implementations[name] = Implementation(prepare, may_fail=name.startswith(_PEFT))
        benchmark = Benchmark(implementations, self._like.device)
        for name, error in benchmark.errors.items():
            records[name]["error"] = error
        for name, outcome in benchmark.outcomes("eager", _STEPS).items():
            records[name] |= outcome | {"status": "ok" if "us" in outcome else "failed"}
        if self._like.is_cuda:
            for (name, _), us in timing.host_times(benchmark.steps, rounds=5).items():
                peak = allocated_by(trainers[name].step, self._like.device).peak
                records[name] |= {"host_us": us / _STEPS, "peak_bytes": peak}
        timed = [record for record in records.values() if "us" in record]
        setting = operator.itemgetter("adapter_dtype", "dropout")
        peft = {setting(record): record["us"] for record in timed if record["implementation"] == _PEFT}
        for record in timed:
            if setting(record) in peft:
                record["speed_over_peft"] = peft[setting(record)] / record["us"]
        _print(list(records.values()), _name_of(self._like.dtype))
        return list(records.values())
