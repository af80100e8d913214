"""The model suite. A case is a model, whose implementations are checked against each other."""

import argparse
import gc
import importlib.util
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

import lora_ops
from lora_ops.bench import results
from lora_ops.bench.driver import Suite
from lora_ops.bench.model import checks, weights
from lora_ops.bench.model.setups import ADAPTERS, RANK, SETUPS, Setup
from lora_ops.bench.model.steps import ForwardPass, compile_regions, steps_of
from lora_ops.bench.results import Json
from lora_ops.measure import timing

_ROUNDS = {"decode": 25, "prefill": 7}
_ROUNDS_BESIDE_GRAPHS = 5  # an eager step of PEFT's takes as long as many replays
_OURS = "lora-ops"


class _Implementations:
    """The base, the pool and PEFT, which share one model's weights."""

    def __init__(self, setup: Setup, like: Tensor) -> None:
        self._setup, self._began = setup, time.perf_counter()
        self._weights = weights.random_weights(setup, like)
        self._adapters = {f"adapter{n}": weights.random_adapter(self._weights) for n in range(ADAPTERS)}
        self._names = list(itertools.islice(itertools.cycle(self._adapters), setup.sequences))
        shape = (setup.sequences, setup.prompt_tokens + 1)
        self._tokens = torch.randint(setup.config["vocab_size"], shape, device=like.device)
        self._steps: dict[str, dict[str, ForwardPass]] = {}
        self._graphs: dict[str, dict[str, torch.cuda.CUDAGraph]] = {}
        self._done("made the weights")

    def records(self) -> Iterator[Json]:
        self._add("base", weights.model_on(self._weights, self._setup))
        model = weights.model_on(self._weights, self._setup)
        pool = lora_ops.attach(model, ADAPTERS, RANK)
        for name, adapter in self._adapters.items():
            pool.load(name, adapter, config=weights.adapter_config(self._setup))
        self._done("loaded the pool")
        with pool.use(self._names):
            self._add(_OURS, model)
            compared = self._add_peft()
            for phase in self._setup.phases:
                yield self._check(phase, compared)
            for phase in self._setup.phases:
                yield from self._time(phase)
        if self._setup.swaps:
            yield self._time_swap(pool)

    def _done(self, work: str) -> None:
        print(f"  [{time.perf_counter() - self._began:4.0f} s] {work}", flush=True)

    def _add(self, name: str, model: Any) -> None:
        self._steps[name] = steps_of(model, self._tokens)
        if self._setup.compiled:
            compile_regions(model)
        for phase, step in self._steps[name].items():
            if self._setup.compiled:
                self._graphs.setdefault(phase, {})[name] = step.capture()
                self._done(f"compiled and captured the {phase} of {name}")
            else:
                step()

    def _add_peft(self) -> list[str]:
        """Runs PEFT, and returns the adapters that it ran. On experts it can run only one in a batch."""
        if not importlib.util.find_spec("peft"):
            return []
        names = self._names[:1] if self._setup.has_experts else list(self._adapters)
        options: dict[str, Any] = {} if self._setup.has_experts else {"adapter_names": self._names}
        model = weights.model_on(self._weights, self._setup)
        model = weights.with_peft(model, {name: self._adapters[name] for name in names}, self._setup)
        self._steps["peft"] = steps_of(model, self._tokens, **options)
        for step in self._steps["peft"].values():
            step()
        self._done("ran PEFT")
        return names

    def _check(self, phase: str, compared: list[str]) -> Json:
        logits = {name: steps[phase].logits for name, steps in self._steps.items()}
        ours, base = logits[_OURS], logits["base"]
        change = checks.checked_change(ours, base, self._names)
        error = checks.checked_error(ours, base, logits["peft"], self._names, compared) if compared else None
        return {"kind": "check", "phase": phase, "change": change, "error": error, "compared": len(compared)}

    def _time(self, phase: str) -> Iterator[Json]:
        eager = {name: steps[phase] for name, steps in self._steps.items()}
        if self._setup.has_experts:
            eager.pop("peft", None)
        has_peft, rounds, times = "peft" in eager, _ROUNDS[phase], {}
        if self._setup.compiled:
            times = timing.replay_times(self._graphs[phase], rounds)
            yield from self._timings(phase, "graph", times, times["base"])
            eager, rounds = {name: eager[name] for name in eager if name not in times}, _ROUNDS_BESIDE_GRAPHS
        eager_times = timing.eager_times(eager, self._tokens.device, rounds)
        yield from self._timings(phase, "eager", eager_times, (times | eager_times)["base"])
        if not has_peft:
            status = "unsupported" if "peft" in self._steps else "absent"
            yield {"kind": "step", "phase": phase, "implementation": "peft", "status": status}

    def _timings(self, phase: str, mode: str, times: Mapping[str, float], base: float) -> Iterator[Json]:
        for name, us in times.items():
            record = {
                "kind": "step",
                "phase": phase,
                "implementation": name,
                "status": "ok",
                "mode": mode,
                "us": us,
            }
            yield record | {"tokens_per_s": 1e6 * self._setup.tokens(phase) / us, "of_base": base / us}

    def _time_swap(self, pool: Any) -> Json:
        """Times paging in. With one adapter more than slots, the next in turn is always paged out."""
        spare = weights.random_adapter(self._weights)
        pool.load("spare", spare, config=weights.adapter_config(self._setup))
        turns, device = itertools.cycle([*self._adapters, "spare"]), self._tokens.device

        def swap() -> None:
            with pool.use(next(turns)):
                pass

        for _ in range(2 * (ADAPTERS + 1)):
            swap()
        size = sum(tensor.nbytes for tensor in spare.values())
        host = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        target = torch.empty_like(host, device=device, pin_memory=False)
        steps = {"swap_us": swap, "copy_us": lambda: target.copy_(host, non_blocking=True)}
        return {"kind": "swap", "bytes": size, **timing.eager_times(steps, device)}


_MODES = {"graph": "compiled, CUDA graph", "eager": "eager"}
_NO_FIGURE = {"absent": "not installed", "unsupported": "cannot mix adapters on experts in a batch"}


def _line(record: Json, setup: Setup) -> str:
    if record["kind"] == "swap":
        return (
            f"swap     {record['swap_us'] / 1e3:.2f} ms to page in {record['bytes'] / 1e6:.1f} MB "
            f"of adapter; {record['copy_us'] / 1e3:.2f} ms for one copy of as many bytes"
        )
    if record["kind"] == "check":
        peft = "PEFT is not installed, so nothing is compared"
        if record["compared"]:
            peft = f"off PEFT by {record['error']:.1g} of that at most ({record['compared']} compared)"
        return f"{record['phase']:9}each adapter changes the logits by {record['change']:.0%} or more; {peft}"
    start = f"{record['phase']:9}{record['implementation']:9}"
    if record["status"] != "ok":
        return start + _NO_FIGURE[record["status"]]
    reason = ": adapter_names= cannot be compiled" if setup.compiled and record["mode"] == "eager" else ""
    return (
        f"{start}{record['us'] / 1e3:9.2f} ms{record['tokens_per_s']:11,.1f} tokens/s"
        f"{record['of_base']:8.1%} of base   {_MODES[record['mode']]}{reason}"
    )


class Models(Suite):
    skips_large_cases = True

    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        usual = [name for name, setup in SETUPS.items() if (setup.device == "cuda") == like.is_cuda]
        chosen = {name: SETUPS[name] for name in options.model or usual}
        for name, setup in chosen.items():
            if setup.device == "cuda" and not like.is_cuda:
                raise ValueError(f"--model {name} needs a GPU, and PyTorch finds none")
        if not importlib.util.find_spec("transformers"):
            raise ImportError("--suite model needs transformers, from pip install 'lora-ops[hf]'")
        saved.update(complete=False, models={})
        self.cases, self._like, self._models = list(chosen.values()), like, saved["models"]
        self._keys = {setup.title: name for name, setup in chosen.items()}

    def measure(self, setup: Setup) -> Iterator[Json]:
        like = self._like if setup.device == "cuda" else torch.empty(0)
        machine, self.records = results.machine_of(like, "transformers", "peft"), []
        self._models[self._keys[setup.title]] = dict(
            machine=machine, setup=setup._asdict(), records=self.records
        )
        print(f"\n{setup.title}; {results.describe(machine)}, transformers {machine['transformers']}")
        batch = f"{setup.sequences} sequences of {setup.prompt_tokens} tokens"
        print(f"{batch}, {ADAPTERS} adapters of rank {RANK}", flush=True)
        for record in _Implementations(setup, like).records():
            print(_line(record, setup), flush=True)
            yield record

    def clean_up(self) -> None:
        torch.compiler.reset()  # all models' layers may count against one limit of recompilations
        gc.collect()  # a model with a replaced forward refers to itself
