"""The flux suite: one denoising step with a stack of two adapters on each prompt."""

import argparse
import functools
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lora_ops
from lora_ops.bench import results
from lora_ops.bench.driver import Suite
from lora_ops.bench.model import checks
from lora_ops.bench.model.weights import ADAPTER_GAIN, Weights
from lora_ops.bench.results import Json
from lora_ops.measure import timing

PROMPTS, RANK, STRENGTHS = 4, 32, (0.8, 1.0)
_OURS, _THEIRS = "lora-ops", "diffusers"


class Step(NamedTuple):
    name: str
    config: Mapping[str, Any]  # where it differs from FLUX.1's
    image_tokens: int
    text_tokens: int
    is_compiled: bool


_GPU_STEP = Step("FLUX.1, 12 of its 57 blocks", dict(num_layers=4, num_single_layers=8), 4096, 512, True)
_CPU_STEP = Step(
    "FLUX.1, 3 blocks of a twelfth of its width",
    dict(num_layers=1, num_single_layers=2, num_attention_heads=2),
    image_tokens=64,
    text_tokens=16,
    is_compiled=False,
)


def _skeleton(step: Step) -> Any:
    from diffusers import FluxTransformer2DModel

    with torch.device("meta"):
        return FluxTransformer2DModel(**step.config).eval().requires_grad_(False)


def _random_weights(step: Step, like: Tensor) -> Weights:
    """Returns a state dict whose layers keep their input's size."""
    weights = {}
    for name, parameter in _skeleton(step).named_parameters():
        if parameter.dim() > 1:
            weights[name] = like.new_empty(parameter.shape).normal_(std=parameter.shape[1] ** -0.5)
        else:
            weights[name] = like.new_full(parameter.shape, 0 if name.endswith("bias") else 1)
    return weights


def _random_adapter(weights: Weights) -> Weights:
    """Returns LoRA for every linear layer of the blocks, the modulation included, under diffusers' keys."""
    adapter = {}
    for name, weight in weights.items():
        if "transformer_blocks." in name and weight.dim() > 1:
            (outputs, inputs), path = weight.shape, f"transformer.{name.removesuffix('.weight')}"
            a, b = weight.new_empty(RANK, inputs), weight.new_empty(outputs, RANK)
            adapter[f"{path}.lora_A.weight"] = a.normal_(std=inputs**-0.5)
            adapter[f"{path}.lora_B.weight"] = b.normal_(std=ADAPTER_GAIN * RANK**-0.5)
    return adapter


def _inputs(step: Step, config: Any, like: Tensor) -> dict[str, Tensor]:
    def normal(*shape: int) -> Tensor:
        return like.new_empty(PROMPTS, *shape).normal_()

    return {
        "hidden_states": normal(step.image_tokens, config.in_channels),
        "encoder_hidden_states": normal(step.text_tokens, config.joint_attention_dim),
        "pooled_projections": normal(config.pooled_projection_dim),
        "timestep": like.new_full([PROMPTS], 0.5),
        "img_ids": like.new_empty(step.image_tokens, 3).random_(64),
        "txt_ids": like.new_zeros(step.text_tokens, 3),
    }


def _as_slices(_module: Any, _inputs: Any, streams: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    """Gives the first single block the strides that the others get, which saves a third of the compiling."""
    return tuple(torch.cat(streams, 1).split([stream.shape[1] for stream in streams], 1))


class Flux(Suite):
    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        if not (importlib.util.find_spec("diffusers") and importlib.util.find_spec("peft")):
            raise ImportError("--suite flux needs diffusers and PEFT, from pip install 'lora-ops[diffusers]'")
        self.cases, self.records, self._like = [_GPU_STEP if like.is_cuda else _CPU_STEP], [], like
        machine = results.machine_of(like, "diffusers", "peft")
        saved.update(complete=False, machine=machine, step=self.cases[0]._asdict(), records=self.records)
        print(f"\n{self.cases[0].name}; {results.describe(machine)}, diffusers {machine['diffusers']}")

    def measure(self, step: Step) -> Iterator[Json]:
        tokens, mode = (
            f"{step.image_tokens} + {step.text_tokens}",
            "compiled" if step.is_compiled else "eager",
        )
        print(f"{PROMPTS} prompts of {tokens} tokens, two adapters of rank {RANK} each, {mode}", flush=True)
        weights, models = _random_weights(step, self._like), {}
        for name in ("base", _OURS, _THEIRS):
            models[name] = _skeleton(step)
            models[name].load_state_dict(weights, assign=True)
        stacks = [
            {f"{prompt}_{place}": strength for place, strength in enumerate(STRENGTHS)}
            for prompt in range(PROMPTS)
        ]
        pool = lora_ops.attach(models[_OURS], PROMPTS * len(STRENGTHS), RANK)
        for name in (name for stack in stacks for name in stack):
            pool.load(name, adapter := _random_adapter(weights))
            if name in stacks[0]:
                models[_THEIRS].load_lora_adapter(adapter, adapter_name=name, low_cpu_mem_usage=True)
        models[_THEIRS].set_adapters(list(stacks[0]), list(STRENGTHS))
        with pool.use(stacks):
            times = self._checked_times(step, models)
        for name, us in times.items():
            note = "   one unmerged stack for all prompts" * (name == _THEIRS)
            print(f"{name:10}{us / 1e3:9.2f} ms{times['base'] / us:8.1%} of base{note}", flush=True)
            yield {"implementation": name, "status": "ok", "us": us, "of_base": times["base"] / us}

    def _checked_times(self, step: Step, models: Mapping[str, Any]) -> dict[str, float]:
        """Every stack must change its prompt's result, and the first must change it as diffusers does."""
        inputs, steps, outputs = _inputs(step, models["base"].config, self._like), {}, {}
        for name, model in models.items():
            if step.is_compiled:
                model.transformer_blocks[-1].register_forward_hook(_as_slices)
                model.compile_repeated_blocks(fullgraph=True, dynamic=False)
            steps[name] = functools.partial(model, **inputs)
            outputs[name] = steps[name]().sample.flatten(1)
        prompts = list(map(str, range(PROMPTS)))
        checks.checked_change(outputs[_OURS], outputs["base"], prompts)
        checks.checked_error(outputs[_OURS], outputs["base"], outputs[_THEIRS], prompts, prompts[:1])
        return timing.eager_times(steps, self._like.device)

    def clean_up(self) -> None:
        torch.compiler.reset()
