"""vLLM's and SGLang's offline engines behind one interface. Each is made in a process of its own."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from lora_ops.bench.engine import files
from lora_ops.bench.model.setups import RANK


class Settings(NamedTuple):
    checkpoint: Path
    config: files.Config
    adapters: Sequence[Path]  # none with LoRA off
    dtype: str
    quantization: str | None  # applied while the checkpoint loads
    decode_sizes: Sequence[int]  # the numbers of sequences that get CUDA graphs
    step_tokens: int
    cache_tokens: int
    context_tokens: int
    arguments: Mapping[str, Any]  # the user's, which override all others


class Request(NamedTuple):
    prompt: list[int]
    adapter: int | None


class Answer(NamedTuple):
    tokens: list[int]  # the new ones
    logprobs: list[float]  # of the new tokens, or if the prompt is scored, of its tokens after the first


class Engine(ABC):
    title: ClassVar[str]
    variable: ClassVar[str]  # turns the plugin on
    environment: ClassVar[Mapping[str, str]]
    starts_beside_others: ClassVar[bool]  # it does not size itself by the memory that it finds free

    @abstractmethod
    def __init__(self, settings: Settings) -> None: ...

    @abstractmethod
    def generate(
        self, requests: Sequence[Request], new_tokens: int, scores: str | None = None
    ) -> list[Answer]:
        """Decodes greedily. `scores` is "prompt" or "new" to get the logprobs of those tokens."""

    @abstractmethod
    def stop(self) -> None: ...

    def seconds(self, requests: Sequence[Request], new_tokens: int) -> dict[str, float]:
        """Times a generation by each clock that the engine has."""
        began = time.perf_counter()
        self.generate(requests, new_tokens)
        return {"wall": time.perf_counter() - began}


class Vllm(Engine):
    title, variable, starts_beside_others = "vLLM", "LORA_OPS_VLLM", True
    environment = dict(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")  # noqa: RUF012

    def __init__(self, settings: Settings) -> None:
        from vllm import LLM

        config, self._adapters = settings.config, settings.adapters
        token_bytes = (
            4 * config["num_hidden_layers"] * config["num_key_value_heads"] * files.head_size(config)
        )
        arguments: dict[str, Any] = dict(
            skip_tokenizer_init=True, dtype=settings.dtype, quantization=settings.quantization,
            max_model_len=settings.context_tokens, max_num_seqs=max(settings.decode_sizes),
            max_num_batched_tokens=settings.step_tokens, enable_prefix_caching=False,
            kv_cache_memory_bytes=settings.cache_tokens * token_bytes,
            gpu_memory_utilization=0.05,  # only a test of the free memory, since the cache's size is given
            kernel_config=dict(enable_jit_warmup=False),
            compilation_config=dict(
                decode_cudagraph_capture_request_sizes=list(settings.decode_sizes),
                prefill_cudagraph_capture_token_sizes=[128],
            ),
        )  # fmt: skip
        if self._adapters:
            arguments |= dict(enable_lora=True, max_loras=len(self._adapters), max_lora_rank=RANK)
        self._llm = LLM(str(settings.checkpoint), **arguments | dict(settings.arguments))
        self._events: list[tuple[Any, Any]] = []
        if torch.cuda.is_available() and self._llm.llm_engine.vllm_config.parallel_config.world_size == 1:
            (runner,) = self._llm.collective_rpc(lambda worker: worker.model_runner)
            graphs: Any = getattr(runner, "cudagraph_manager", None)
            if hasattr(graphs, "run_fullgraph"):
                runner.model.forward = self._between_events(runner.model.forward)
                graphs.run_fullgraph = self._between_events(graphs.run_fullgraph)

    def _between_events(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            result = forward(*args, **kwargs)
            end.record()
            self._events.append((start, end))
            return result

        return timed

    def seconds(self, requests: Sequence[Request], new_tokens: int) -> dict[str, float]:
        """The second clock is the GPU's, over the model's forward passes."""
        self._events.clear()
        seconds = super().seconds(requests, new_tokens)
        if self._events:
            torch.cuda.synchronize()
            seconds["forward"] = sum(start.elapsed_time(end) for start, end in self._events) / 1e3
        return seconds

    def generate(
        self, requests: Sequence[Request], new_tokens: int, scores: str | None = None
    ) -> list[Answer]:
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        asked = {None: {}, "prompt": {"prompt_logprobs": 0}, "new": {"logprobs": 0}}[scores]
        adapters = {n: LoRARequest(str(n), n + 1, str(path)) for n, path in enumerate(self._adapters)}
        outputs = self._llm.generate(
            [{"prompt_token_ids": request.prompt} for request in requests],
            SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, **asked),
            lora_request=[
                None if request.adapter is None else adapters[request.adapter] for request in requests
            ],
            use_tqdm=False,
        )
        answers = []
        for output in outputs:
            new = output.outputs[0]
            steps = zip(new.token_ids, new.logprobs or (), strict=False)
            if scores == "prompt":
                steps = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
            answers.append(Answer(list(new.token_ids), [step[token].logprob for token, step in steps]))
        return answers

    def stop(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


class Sglang(Engine):
    title, variable, starts_beside_others = "SGLang", "LORA_OPS_SGLANG", False
    environment = dict(SGLANG_HOST_IP="127.0.0.1")  # noqa: RUF012

    def __init__(self, settings: Settings) -> None:
        import sglang

        arguments: dict[str, Any] = dict(
            model_path=str(settings.checkpoint), skip_tokenizer_init=True, dtype=settings.dtype,
            quantization=settings.quantization, context_length=settings.context_tokens,
            max_running_requests=max(settings.decode_sizes), chunked_prefill_size=settings.step_tokens,
            disable_radix_cache=True, max_total_tokens=settings.cache_tokens, log_level="info",
            cuda_graph_bs_decode=list(settings.decode_sizes),
        )  # fmt: skip
        if settings.adapters:
            # Requests with no adapter take a slot too.
            arguments |= dict(
                enable_lora=True, max_device_loras=len(settings.adapters) + 1, max_lora_rank=RANK,
                lora_paths=[f"{n}={path}" for n, path in enumerate(settings.adapters)],
                lora_target_modules=files.targets(settings.config),
            )  # fmt: skip
        self._engine = sglang.Engine(**arguments | dict(settings.arguments))

    def generate(
        self, requests: Sequence[Request], new_tokens: int, scores: str | None = None
    ) -> list[Answer]:
        names = [None if request.adapter is None else str(request.adapter) for request in requests]
        outputs = self._engine.generate(
            input_ids=[request.prompt for request in requests],
            sampling_params=dict(max_new_tokens=new_tokens, temperature=0, ignore_eos=True),
            lora_path=names if any(names) else None,
            return_logprob=scores is not None,
            logprob_start_len=0 if scores == "prompt" else -1,
        )
        answers = []
        for output in outputs:
            steps = output["meta_info"].get("output_token_logprobs") or []
            if scores == "prompt":
                steps = output["meta_info"]["input_token_logprobs"][1:]
            answers.append(Answer(output["output_ids"], [step[0] for step in steps]))
        return answers

    def stop(self) -> None:
        self._engine.shutdown()


ENGINES: dict[str, type[Engine]] = {"vllm": Vllm, "sglang": Sglang}
_started: list[Engine] = []


def start(kind: type[Engine], settings: Settings, uses_plugin: bool, log: Path) -> None:
    """Starts this process's engine, whose output then goes to `log`."""
    os.environ.update(kind.environment, HF_HUB_OFFLINE="1")
    if not uses_plugin:
        os.environ[kind.variable] = "0"
    elif os.environ.get(kind.variable) != "add-on":
        os.environ[kind.variable] = "1"
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    _started.append(kind(settings))


def call(method: str, *arguments: Any) -> Any:
    """Calls a method of this process's engine."""
    return getattr(_started[0], method)(*arguments)


def stop() -> None:
    while _started:
        _started.pop().stop()
