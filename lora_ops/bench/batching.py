"""The batching suite: transformers' continuous batching, with and without an adapter on every request."""

import argparse
import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lora_ops
from lora_ops.bench import results
from lora_ops.bench.driver import Suite
from lora_ops.bench.model import weights
from lora_ops.bench.model.setups import RANK, SETUPS
from lora_ops.bench.results import Json
from lora_ops.measure import timing
from lora_ops.measure.accuracy import WrongRowError

ADAPTERS = 16
_OURS = "lora-ops"
_PATIENCE_SECONDS = 600  # for one result, which may wait for kernels to compile
# In 16 bits, rounding flips some choices between nearly equal logits. The base's tokens would give 1 or more.
_MOST_SHORTFALL = 0.5


class Load(NamedTuple):
    """The requests of one round, which all arrive at once."""

    name: str  # "graph" or "eager"
    requests: int
    prompt_tokens: int
    new_tokens: int
    rounds: int


_GPU_LOADS = (Load("graph", 64, 64, 64, rounds=5), Load("eager", 64, 64, 32, rounds=3))
_CPU_LOADS = (Load("eager", ADAPTERS, 8, 4, rounds=3),)


class _Server:
    """A running manager. Calling it serves one round of new prompts, so no prefix is ever cached."""

    def __init__(self, model: Any, load: Load, names: Sequence[str] | None) -> None:
        from transformers import ContinuousBatchingConfig, GenerationConfig

        settings = ContinuousBatchingConfig(
            num_blocks=2 * load.requests,
            max_batch_tokens=load.requests * load.prompt_tokens // 2,
            max_requests_per_batch=load.requests,
            use_cuda_graph=load.name == "graph",
            # Attention reads the padding too, so the default of 16,384 tokens would hide the adapters' time.
            kv_padding_interval_size=2048,
        )
        greedy = GenerationConfig(max_new_tokens=load.new_tokens, do_sample=False, eos_token_id=-1)
        self._manager = model.init_continuous_batching(greedy, continuous_batching_config=settings)
        self._manager.start()
        self._load, self._vocabulary = load, model.config.vocab_size
        self._options = {} if names is None else {"adapter_names": names}
        self.sequences: list[list[int]] = []  # of the latest round, prompts included

    def __call__(self) -> None:
        prompts = torch.randint(self._vocabulary, (self._load.requests, self._load.prompt_tokens))
        ids, sequences = self._manager.add_requests(prompts.tolist(), **self._options), {}
        for _ in ids:
            result = self._manager.get_result(timeout=_PATIENCE_SECONDS)
            if result is None or result.error:
                raise RuntimeError(f"continuous batching failed: {result.error if result else 'no result'}")
            sequences[result.request_id] = result.prompt_ids + result.generated_tokens
        self.sequences = [sequences[request_id] for request_id in ids]

    def close(self) -> None:
        self._manager.stop(hard_stop=True)


def _shortfall(model: Any, sequences: Tensor, new_tokens: int, **options: Any) -> Tensor:
    """Returns how far each sequence's new tokens are below the best logits of a plain forward pass."""
    logits = model(sequences[:, :-1], logits_to_keep=new_tokens, use_cache=False, **options).logits
    return (logits.amax(2) - logits.gather(2, sequences[:, -new_tokens:, None])[..., 0]).float().mean(1)


class Batching(Suite):
    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        if not importlib.util.find_spec("transformers"):
            raise ImportError("--suite batching needs transformers, from pip install 'lora-ops[hf]'")
        setup, machine = (
            SETUPS["llama" if like.is_cuda else "smollm"],
            results.machine_of(like, "transformers"),
        )
        self.cases, self.records = _GPU_LOADS if like.is_cuda else _CPU_LOADS, []
        saved.update(complete=False, machine=machine, model=setup.title, records=self.records)
        print(f"\n{setup.title}; {results.describe(machine)}, transformers {machine['transformers']}")
        print(f"Continuous batching with SDPA, {ADAPTERS} adapters of rank {RANK}", flush=True)
        # With tied random weights, a model only repeats its last token, whatever its adapter.
        setup = setup._replace(config={**setup.config, "tie_word_embeddings": False})
        tensors = weights.random_weights(setup, like)
        self._models = {name: weights.model_on(tensors, setup) for name in ("base", _OURS)}
        for model in self._models.values():
            model._supports_flash_attn = False  # transformers would switch to it, and may download it
        self._pool = lora_ops.attach(self._models[_OURS], ADAPTERS, RANK)
        for index in range(ADAPTERS):
            self._pool.load(str(index), weights.random_adapter(tensors), weights.adapter_config(setup))

    def measure(self, load: Load) -> Iterator[Json]:
        names = list(itertools.islice(itertools.cycle(self._pool.names()), load.requests))
        with ExitStack() as stack:
            servers = {
                name: stack.enter_context(closing(_Server(model, load, names if name == _OURS else None)))
                for name, model in self._models.items()
            }
            times = timing.eager_times(servers, self._models["base"].device, load.rounds)
        # A running manager has the model's attention, so the check has to wait for its end.
        shortfall = self._checked_shortfall(servers[_OURS].sequences[:ADAPTERS], load.new_tokens)
        for name, us in times.items():
            speed, of_base = 1e6 * load.requests * load.new_tokens / us, times["base"] / us
            batch = f"{load.requests} requests of {load.prompt_tokens} + {load.new_tokens} tokens"
            print(f"{load.name:7}{batch}   {name:9}{speed:9,.1f} tokens/s{of_base:8.1%} of base", flush=True)
            figures = {"us": us, "tokens_per_s": speed, "of_base": of_base, "shortfall": shortfall}
            yield {"load": load._asdict(), "implementation": name, "status": "ok", **figures}

    def _checked_shortfall(self, sequences: list[list[int]], new_tokens: int) -> float:
        """The most that a request's tokens fall short under its adapter, over how far under the base."""
        tokens = torch.tensor(sequences, device=self._models["base"].device)
        adapted = _shortfall(self._models[_OURS], tokens, new_tokens, adapter_names=self._pool.names())
        shortfall = float(adapted.max() / _shortfall(self._models["base"], tokens, new_tokens).mean())
        if not shortfall <= _MOST_SHORTFALL:
            raise WrongRowError(f"{_OURS}: a request's tokens are not those that its adapter gives")
        return shortfall
