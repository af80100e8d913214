"""Three engines hold one checkpoint. Their logprobs are compared, and then they are timed in turns."""

import argparse
import importlib.util
import multiprocessing
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora_ops.bench import results
from lora_ops.bench.driver import Suite
from lora_ops.bench.engine import engines, files
from lora_ops.bench.engine.engines import ENGINES, Request, Settings
from lora_ops.bench.model.setups import ADAPTERS, SETUPS
from lora_ops.bench.results import Json
from lora_ops.measure.accuracy import WrongRowError

WEIGHTS = ("16-bit", "fp8", "int4")
_BASE, _THEIRS, _OURS = "base", "engine", "lora-ops"
# Of the adapters' effect on the logprobs. A sequence with no adapter, or the wrong one, is off by about 1.
_MOST_DIFFERENCE = 0.35
_MOST_SCORED = 36  # sequences of a step, since scoring keeps the logits of every token


class Step(NamedTuple):
    """A decode of `steps` steps, or with 0 a prefill. The sequences take the adapters in rotation."""

    sequences: int
    prompt_tokens: int
    steps: int
    adapters: int = ADAPTERS

    @property
    def name(self) -> str:
        size = f"decode {self.sequences}" if self.steps else f"prefill {self.sequences * self.prompt_tokens}"
        return f"{size}, " + {0: "no adapter", 1: "1 adapter"}.get(self.used, f"{self.used} adapters")

    @property
    def used(self) -> int:
        return min(self.adapters, self.sequences)


class Plan(NamedTuple):
    steps: Sequence[Step]
    rounds: int
    checked_tokens: int


_ON_GPU = Plan(
    [
        *(Step(sequences, 64, 64) for sequences in (1, 32, 128)),
        Step(8, 1024, 0),
        Step(384, 64, 64, adapters=32),
        Step(32, 64, 64, adapters=0),
    ],
    rounds=5,
    checked_tokens=32,
)
_ON_CPU = Plan([Step(3, 4, 4, adapters=2), Step(2, 8, 0, adapters=2)], rounds=1, checked_tokens=4)


class Case(NamedTuple):
    engine: str
    model: str
    weights: str

    @property
    def name(self) -> str:
        return f"{ENGINES[self.engine].title}, {self.model} in {self.weights}"


class _Process:
    """One engine. Its errors name its log."""

    def __init__(self, executor: ProcessPoolExecutor, log: Path) -> None:
        self.executor, self.log = executor, log

    def result(self, future: Future) -> Any:
        try:
            return future.result()
        except Exception as error:
            raise OSError(f"an engine failed with {error!r}. Its output is in {self.log}") from error

    def call(self, method: str, *arguments: Any) -> Any:
        return self.result(self.executor.submit(engines.call, method, *arguments))

    def stop(self) -> None:
        with suppress(BrokenExecutor):  # its process has died
            wait([self.executor.submit(engines.stop)])


def _requests(step: Step, vocabulary: int, cycle: int, has_adapters: bool = True) -> list[Request]:
    """Returns the same prompts each time. Those whose place in the cycle is past the adapters have none."""
    shape, generator = (step.sequences, step.prompt_tokens), torch.Generator().manual_seed(0)
    prompts = torch.randint(vocabulary, shape, generator=generator).tolist()
    adapters = {adapter: adapter for adapter in range(step.adapters * has_adapters)}
    return [Request(prompt, adapters.get(row % max(cycle, 1))) for row, prompt in enumerate(prompts)]


def _differences(step: Step, vocabulary: int, tokens: int, processes: Mapping[str, _Process]) -> Json:
    """Has the other engines score what ours generates. Figures are root mean squares over a sequence."""
    requests = _requests(step, vocabulary, step.adapters + 1)
    answers = processes[_OURS].call("generate", requests, tokens, "new")[:_MOST_SCORED]
    texts = [
        Request(one.prompt + new.tokens, one.adapter) for one, new in zip(requests, answers, strict=False)
    ]

    def scores(name: str, batch: list[Request]) -> Tensor:
        scored = processes[name].call("generate", batch, 1, "prompt")
        return torch.tensor([answer.logprobs[-tokens:] for answer in scored])

    theirs, base = scores(_THEIRS, texts), scores(_BASE, [text._replace(adapter=None) for text in texts])
    ours = torch.tensor([answer.logprobs for answer in answers])
    difference, effect = ((theirs - other).square().mean(1).sqrt() for other in (ours, base))
    effects = [size for size, text in zip(effect.tolist(), texts, strict=True) if text.adapter is not None]
    return {"worst": difference.max().item(), "effects": effects}


def _speeds(step: Step, requests: list[Request], process: _Process) -> dict[str, float]:
    """Returns tokens a second by each clock. A decode's time is a long generation's less a short one's."""
    short = process.call("seconds", requests, 2 if step.steps else 1)
    if not step.steps:
        return {clock: step.sequences * step.prompt_tokens / time for clock, time in short.items()}
    long = process.call("seconds", requests, 2 + step.steps)
    return {clock: step.sequences * step.steps / (long[clock] - short[clock]) for clock in short}


class Engines(Suite):
    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        installed = [name for name in ENGINES if importlib.util.find_spec(name)]
        if missing := [name for name in options.engine or () if name not in installed]:
            raise ImportError(f"--engine {missing[0]} is not installed")
        if not installed:
            raise ImportError("--suite engine needs vLLM or SGLang, and neither is installed")
        self.cases = [
            Case(engine, model, weights)
            for engine in options.engine or installed
            for model in options.model or ["llama" if like.is_cuda else "smollm"]
            for weights in options.weights or WEIGHTS[:1]
        ]
        self._like, self._plan = (like, _ON_GPU) if like.is_cuda else (like.half(), _ON_CPU)
        self.records, self._options = [], options
        machine = results.machine_of(self._like, *ENGINES)
        saved.update(complete=False, machine=machine, arguments=options.engine_args, records=self.records)
        print(f"\nWhole engines: tokens a second, and their share of the base's; {results.describe(machine)}")

    def measure(self, case: Case) -> Iterator[Json]:
        config = dict(SETUPS[case.model].config)
        config["num_hidden_layers"] = self._options.layers or config["num_hidden_layers"]
        print(f"\n{case.name}, {config['num_hidden_layers']} layers", flush=True)
        with tempfile.TemporaryDirectory() as folder, self._started(case, config, Path(folder)) as processes:
            lines = [line for line in processes[_OURS].log.read_text().splitlines() if "lora-ops: " in line]
            if not lines or "every layer is left" in lines[0]:
                raise ValueError(f"the plugin serves no layer. See {processes[_OURS].log}")
            print(line := lines[0][lines[0].index("lora-ops: ") :])
            record = {**case._asdict(), "layers": config["num_hidden_layers"], "plugin": line}
            yield record | self._check(config["vocab_size"], processes)
            print(f"{'step':28}{'clock':>8}", *(f"{name:>18}" for name in processes))
            for step in self._plan.steps:
                yield record | self._time(step, config["vocab_size"], processes)

    def _settings(self, case: Case, config: files.Config, folder: Path) -> Settings:
        """Writes the checkpoint and the adapters into `folder`."""
        steps, new_tokens = self._plan.steps, max(self._plan.checked_tokens, self._plan.steps[0].steps) + 32
        adapters = [folder / str(index) for index in range(max(step.adapters for step in steps))]
        files.write_checkpoint(folder / "model", config, case.weights == "int4", self._like)
        for adapter in adapters:
            files.write_adapter(adapter, config, self._like)
        torch.cuda.empty_cache()
        return Settings(
            folder / "model", config, adapters, str(self._like.dtype).removeprefix("torch."),
            quantization="fp8" if case.weights == "fp8" else None,
            decode_sizes=sorted({step.sequences for step in steps if step.steps}),
            step_tokens=max(step.sequences * step.prompt_tokens for step in steps if not step.steps),
            cache_tokens=max(step.sequences * (step.prompt_tokens + new_tokens) for step in steps),
            context_tokens=max(step.prompt_tokens for step in steps) + new_tokens,
            arguments=self._options.engine_args or {},
        )  # fmt: skip

    @contextmanager
    def _started(self, case: Case, config: files.Config, folder: Path) -> Iterator[dict[str, _Process]]:
        kind, settings = ENGINES[case.engine], self._settings(case, config, folder)
        with ExitStack() as stack:
            processes, starts = {}, {}
            for name in (_BASE, _THEIRS, _OURS):
                executor = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                log = self._options.output / f"{'-'.join(case)}-{name}.log"
                processes[name] = process = _Process(executor, log)
                stack.callback(process.stop)
                with_adapters = settings._replace(adapters=[]) if name == _BASE else settings
                starts[name] = executor.submit(engines.start, kind, with_adapters, name == _OURS, log)
                if not kind.starts_beside_others:
                    process.result(starts[name])
            for name, process in processes.items():
                process.result(starts[name])
            yield processes

    def _check(self, vocabulary: int, processes: Mapping[str, _Process]) -> Json:
        tokens = self._plan.checked_tokens
        found = [_differences(step, vocabulary, tokens, processes) for step in self._plan.steps]
        worst = torch.tensor([one["worst"] for one in found]).max().item()
        effect = statistics.mean(size for one in found for size in one["effects"])
        text = f"differ from the engine's by {worst:.3f} at worst; the adapters' effect is {effect:.3f}"
        if not worst < _MOST_DIFFERENCE * effect:
            raise WrongRowError(f"the plugin, whose logprobs {text}")
        print(f"logprobs {text}", flush=True)
        return {"worst_difference": worst, "mean_effect": effect}

    def _time(self, step: Step, vocabulary: int, processes: Mapping[str, _Process]) -> Json:
        requests = {name: _requests(step, vocabulary, step.adapters, name != _BASE) for name in processes}
        warm_up, *rounds = (
            {name: _speeds(step, requests[name], process) for name, process in processes.items()}
            for _ in range(1 + self._plan.rounds)
        )
        speeds = {
            clock: {name: statistics.median(turn[name][clock] for turn in rounds) for name in processes}
            for clock in warm_up[_BASE]
        }
        for clock, by_name in speeds.items():
            cells = (f"{speed:11,.0f} {speed / by_name[_BASE]:6.1%}" for speed in by_name.values())
            print(f"{step.name:28}{clock:>8}", *cells, flush=True)
        return {"step": step._asdict(), "tokens_per_second": speeds}
