"""The QLoRA suite: a training step on an NF4 base, in the pool and in PEFT with bitsandbytes."""

import argparse
import functools
import gc
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import lora_ops
from lora_ops.bench import results
from lora_ops.bench.driver import Suite
from lora_ops.bench.model import weights
from lora_ops.bench.model.setups import ADAPTERS, RANK, SETUPS, Setup
from lora_ops.bench.results import Json
from lora_ops.measure import timing
from lora_ops.measure.accuracy import WrongRowError
from lora_ops.measure.memory import allocated_by

_LIBRARIES = ("transformers", "peft", "bitsandbytes")
_THEIRS = "peft"
# A few blocks show the same ratio as all. A small vocabulary keeps the loss out of the time and the memory.
_SIZES = {"num_hidden_layers": 8, "vocab_size": 4096, "use_cache": False}
_MOST_ERROR = 0.1  # of the gradients, relative to PEFT's. Both round to 16 bits at every layer.


class Load(NamedTuple):
    """A batch of one sequence for each adapter."""

    tokens: int  # of each sequence
    checkpointing: bool

    @property
    def name(self) -> str:
        return f"{ADAPTERS * self.tokens} tokens{', checkpointed' * self.checkpointing}"


_GPU_LOADS = (Load(64, False), Load(256, False), Load(256, True), Load(1024, True))
_CPU_LOADS = (Load(4, False),)


class _Run:
    """One implementation's model, and the float32 adapters that it trains with AdamW."""

    def __init__(self, model: Any, parameters: Mapping[str, Tensor], **choice: Any) -> None:
        self.model, self._parameters, self._choice = model.train(), parameters, choice
        # The step costs the same at this rate, and leaves every case the same adapters to be checked on.
        self._optimiser = torch.optim.AdamW(parameters.values(), lr=0.0, fused=True)

    def set_checkpointing(self, is_on: bool) -> None:
        # Newer releases of transformers warn of these names, and older ones have no others.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            if is_on:
                self.model.gradient_checkpointing_enable({"use_reentrant": False})
            else:
                self.model.gradient_checkpointing_disable()

    def _backward(self, ids: Tensor) -> None:
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            loss = self.model(input_ids=ids, labels=ids, **self._choice).loss
        loss.backward()

    def step(self, ids: Tensor) -> None:
        self._backward(ids)
        self._optimiser.step()
        self._optimiser.zero_grad()

    def gradient(self, ids: Tensor) -> Tensor:
        """Of all tensors in the order of PEFT's keys, summed over the adapters, which are equal."""
        self._backward(ids)
        sums: dict[str, Any] = {}
        for name, parameter in self._parameters.items():
            key = name.rpartition(":")[2].replace(".default", "")
            sums[key] = sums.get(key, 0) + parameter.grad
        self._optimiser.zero_grad()
        return torch.cat([sums[key].flatten() for key in sorted(sums)])


def _in_nf4(model: Any) -> Any:
    """Quantises the decoder's linear layers as `BitsAndBytesConfig` does, with double quantisation."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for path, wide in list(model.model.layers.named_modules()):
        if isinstance(wide, nn.Linear):
            weight = wide.weight.data
            layer = Linear4bit(*weight.shape[::-1], False, weight.dtype, quant_type="nf4", device="meta")
            layer.weight = Params4bit(weight, quant_type="nf4", module=layer).to(weight.device)
            model.model.layers.set_submodule(path, layer)
    model.is_loaded_in_4bit = True
    return model


def _in_peft(model: Any, adapter: weights.Weights, setup: Setup) -> _Run:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(**weights.adapter_config(setup)))
    peft.set_peft_model_state_dict(model, dict(adapter))
    return _Run(model, {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad})


def _in_pool(model: Any, adapter: weights.Weights, setup: Setup, count: int) -> _Run:
    config, names = weights.adapter_config(setup), [str(number) for number in range(count)]
    pool = lora_ops.attach(model, count, RANK, config["target_modules"])
    for name in names:
        pool.load(name, adapter, config)
    parameters = {f"{name}:{key}": tensor for name in names for key, tensor in pool.named_parameters(name)}
    return _Run(model, parameters, adapter_names=names * (ADAPTERS // count))


class Qlora(Suite):
    is_inference = False

    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        if missing := [name for name in _LIBRARIES if not importlib.util.find_spec(name)]:
            raise ImportError(f"--suite qlora needs pip install {' '.join(missing)}")
        setup = SETUPS["llama" if like.is_cuda else "smollm"]
        setup = setup._replace(config={**setup.config, **_SIZES})
        machine, title = (
            results.machine_of(like, *_LIBRARIES),
            f"{_SIZES['num_hidden_layers']} blocks of {setup.title}",
        )
        self.cases, self.records = _GPU_LOADS if like.is_cuda else _CPU_LOADS, []
        saved.update(complete=False, machine=machine, model=title, records=self.records)
        print(f"\n{title} in NF4; {results.describe(machine)}, bitsandbytes {machine['bitsandbytes']}")
        print(f"Forward, backward and AdamW, with float32 adapters of rank {RANK}", flush=True)
        tensors = weights.random_weights(setup, like)
        adapter, self._device = weights.random_adapter(tensors), like.device
        makers: dict[str, Callable[..., _Run]] = {
            _THEIRS: _in_peft,
            "lora-ops, 1 adapter": functools.partial(_in_pool, count=1),
            f"lora-ops, {ADAPTERS} adapters": functools.partial(_in_pool, count=ADAPTERS),
        }
        self._runs: dict[str, _Run] = {}
        self._held: dict[str, int] = {}  # the bytes of each one's 4-bit weights, adapters and optimiser

        def start(name: str) -> None:
            self._runs[name] = makers[name](_in_nf4(weights.model_on(tensors, setup)), adapter, setup)
            self._runs[name].step(self._batch(self.cases[0]))
            gc.collect()

        start(_THEIRS)  # cuBLAS allocates its workspaces now, so that they count against no one.
        self._runs.clear()
        gc.collect()
        for name in makers:
            self._held[name] = allocated_by(functools.partial(start, name), like.device).kept

    def _batch(self, load: Load) -> Tensor:
        return torch.randint(_SIZES["vocab_size"], (ADAPTERS, load.tokens), device=self._device)

    def measure(self, load: Load) -> Iterator[Json]:
        ids, errors = self._batch(load), {}
        for run in self._runs.values():
            run.set_checkpointing(load.checkpointing)
        expected = self._runs[_THEIRS].gradient(ids)
        for name, run in self._runs.items():
            errors[name] = float((run.gradient(ids) - expected).norm() / expected.norm())
            if not errors[name] <= _MOST_ERROR:
                raise WrongRowError(f"{name}: its gradients are off from PEFT's by {errors[name]:.1%}")
        steps = {name: functools.partial(run.step, ids) for name, run in self._runs.items()}
        times = timing.eager_times(steps, self._device, rounds=5)
        for name, us in times.items():
            peak, speed = self._held[name] + allocated_by(steps[name], self._device).peak, times[_THEIRS] / us
            memory = f"{peak / 1e9:8.2f} GB" if peak else ""
            print(f"{load.name:27}{name:22}{us / 1e3:9.1f} ms{speed:6.2f}x PEFT's speed{memory}", flush=True)
            figures = {"us": us, "speedup": speed, "peak_bytes": peak or None, "error": errors[name]}
            yield {"load": load._asdict(), "implementation": name, "status": "ok", **figures}
