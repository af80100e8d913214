"""Takes each model through its checks and timings, printing and saving every result as it comes."""

import argparse
import gc
import importlib.util
import itertools
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lora_ops
from lora_ops.bench import results, sweeping, timing
from lora_ops.bench.model import building, checking
from lora_ops.bench.model.building import Weights
from lora_ops.bench.model.setups import ADAPTERS, RANK, SETUPS, Setup
from lora_ops.bench.model.stepping import Step, compile_regions, steps_of

VERSION = 1
FLAGS = {
    "model": dict(
        nargs="+", choices=list(SETUPS), help="for --suite model (default: llama qwen on a GPU, else smollm)"
    )
}

_ROUNDS = {"decode": 25, "prefill": 7}
_ROUNDS_BESIDE_GRAPHS = 5  # an eager step of PEFT's takes as long as many replays
_OURS = "lora-ops"

Finding = dict[str, Any]


class _Contest:
    """One model's entrants, which share its weights."""

    def __init__(self, setup: Setup, like: Tensor) -> None:
        self._setup, self._began = setup, time.perf_counter()
        torch.manual_seed(0)
        self._weights = building.random_weights(setup, like)
        self._adapters = {f"adapter{n}": building.random_adapter(self._weights) for n in range(ADAPTERS)}
        self._names = list(itertools.islice(itertools.cycle(self._adapters), setup.sequences))
        shape = (setup.sequences, setup.prompt_tokens + 1)
        self._tokens = torch.randint(setup.config["vocab_size"], shape, device=like.device)
        self._steps: dict[str, dict[str, Step]] = {}
        self._graphs: dict[str, dict[str, torch.cuda.CUDAGraph]] = {}
        self._done("made the weights")

    def findings(self) -> Iterator[Finding]:
        self._enter("base", building.model_on(self._weights, self._setup))
        model = building.model_on(self._weights, self._setup)
        pool = lora_ops.attach(model, ADAPTERS, RANK)
        for name, adapter in self._adapters.items():
            pool.load(name, adapter, config=building.adapter_config(self._setup))
        self._done("loaded the pool")
        with pool.use(self._names):
            self._enter(_OURS, model)
            compared = self._enter_peft()
            for phase in self._setup.phases:
                yield self._check(phase, compared)
            for phase in self._setup.phases:
                yield from self._time(phase)
        if self._setup.swaps:
            yield self._time_swap(pool)

    def _done(self, work: str) -> None:
        print(f"  [{time.perf_counter() - self._began:4.0f} s] {work}", flush=True)

    def _enter(self, entrant: str, model: Any) -> None:
        self._steps[entrant] = steps_of(model, self._tokens)
        if self._setup.compiled:
            compile_regions(model)
        for phase, step in self._steps[entrant].items():
            if self._setup.compiled:
                self._graphs.setdefault(phase, {})[entrant] = step.capture()
                self._done(f"compiled and captured the {phase} of {entrant}")
            else:
                step()

    def _enter_peft(self) -> list[str]:
        """The adapters whose sequences PEFT has run. With experts it can run only one, on all of them."""
        if not importlib.util.find_spec("peft"):
            return []
        names = self._names[:1] if self._setup.has_experts else list(self._adapters)
        options: dict[str, Any] = {} if self._setup.has_experts else {"adapter_names": self._names}
        model = building.model_on(self._weights, self._setup)
        model = building.with_peft(model, {name: self._adapters[name] for name in names}, self._setup)
        self._steps["peft"] = steps_of(model, self._tokens, **options)
        for step in self._steps["peft"].values():
            step()
        self._done("ran PEFT")
        return names

    def _check(self, phase: str, compared: list[str]) -> Finding:
        logits = {entrant: steps[phase].logits for entrant, steps in self._steps.items()}
        ours, base = logits[_OURS], logits["base"]
        change = checking.checked_change(ours, base, self._names)
        error = (
            checking.checked_error(ours, base, logits["peft"], self._names, compared) if compared else None
        )
        return {"kind": "check", "phase": phase, "change": change, "error": error, "compared": len(compared)}

    def _time(self, phase: str) -> Iterator[Finding]:
        eager = {entrant: steps[phase] for entrant, steps in self._steps.items()}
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
            yield {"kind": "step", "phase": phase, "entrant": "peft", "status": status}

    def _timings(self, phase: str, mode: str, times: Mapping[str, float], base: float) -> Iterator[Finding]:
        for entrant, us in times.items():
            yield {
                "kind": "step",
                "phase": phase,
                "entrant": entrant,
                "status": "ok",
                "mode": mode,
                "us": us,
                "tokens_per_s": 1e6 * self._setup.tokens(phase) / us,
                "of_base": base / us,
            }

    def _time_swap(self, pool: Any) -> Finding:
        """With one adapter more than slots, the next in turn is always the one that was paged out."""
        spare: Weights = building.random_adapter(self._weights)
        pool.load("spare", spare, config=building.adapter_config(self._setup))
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


def _line(found: Finding, setup: Setup) -> str:
    if found["kind"] == "swap":
        return (
            f"swap     {found['swap_us'] / 1e3:.2f} ms to page in {found['bytes'] / 1e6:.1f} MB of adapter; "
            f"{found['copy_us'] / 1e3:.2f} ms for one copy of as many bytes"
        )
    if found["kind"] == "check":
        peft = "PEFT is not installed, so nothing is compared"
        if found["compared"]:
            peft = f"off PEFT by {found['error']:.1g} of that at most ({found['compared']} compared)"
        return f"{found['phase']:9}each adapter changes the logits by {found['change']:.0%} or more; {peft}"
    start = f"{found['phase']:9}{found['entrant']:9}"
    if found["status"] != "ok":
        return start + _NO_FIGURE[found["status"]]
    reason = ": adapter_names= cannot be compiled" if setup.compiled and found["mode"] == "eager" else ""
    return (
        f"{start}{found['us'] / 1e3:9.2f} ms{found['tokens_per_s']:11,.1f} tokens/s"
        f"{found['of_base']:8.1%} of base   {_MODES[found['mode']]}{reason}"
    )


def _run_model(name: str, saved: dict[str, Any], path: Path) -> None:
    setup = SETUPS[name]
    like = sweeping.usual_like() if setup.device == "cuda" else torch.empty(0)
    machine = results.machine_of(like, "transformers", "peft")
    own: dict[str, Any] = {"machine": machine, "setup": setup._asdict(), "records": []}
    saved["models"][name] = own
    print(f"\n{setup.title}; {results.describe(own)}, transformers {machine['transformers']}")
    batch = f"{setup.sequences} sequences of {setup.prompt_tokens} tokens"
    print(f"{batch}, {ADAPTERS} adapters of rank {RANK}", flush=True)
    # Capture needs a stream other than the default one, and libraries are best warmed on the same.
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if like.is_cuda else None):
        for found in _Contest(setup, like).findings():
            print(_line(found, setup), flush=True)
            own["records"].append(found)
            results.write(saved, path)


def run(options: argparse.Namespace, path: Path) -> None:
    """If it raises, `path` holds the results that came before."""
    on_gpu = torch.cuda.is_available()
    usual = [name for name, setup in SETUPS.items() if (setup.device == "cuda") == on_gpu]
    names = list(dict.fromkeys(options.model or usual))
    for name in names:
        if SETUPS[name].device == "cuda" and not on_gpu:
            raise ValueError(f"--model {name} needs a GPU, and PyTorch finds none")
    if not importlib.util.find_spec("transformers"):
        raise ImportError("--suite model needs transformers, from pip install 'lora-ops[hf]'")
    saved: dict[str, Any] = {"version": VERSION, "complete": False, "models": {}}
    skipped = []
    for name in names:
        try:
            _run_model(name, saved, path)
        except torch.OutOfMemoryError:
            print(f"{SETUPS[name].title}: skipped, out of memory", flush=True)
            skipped.append(name)
        torch.compiler.reset()  # all models' layers may count against one limit of recompilations
        gc.collect()  # a model with a replaced forward refers to itself
    results.write(saved | {"complete": not skipped}, path)
