"""Refuses the trainers, settings and models with which an adapter would not get its own result."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
import transformers
from torch import nn

from lora_ops.pool.layers.fp8 import Fp8Linear
from lora_ops.pool.pool import Pool, adapted_model
from lora_ops.pool.training.model import TrainableModel

# These turn their last rate into a share of `args.learning_rate`.
_LAST_RATES = {"cosine_with_min_lr": "min_lr", "cosine_warmup_with_min_lr": "min_lr", "polynomial": "lr_end"}


# Of TRL's trainers, the mixin alone serves only these. The others make rows, losses or models of their own.
_PLAIN_TRAINERS = ("trl.trainer.base_trainer._BaseTrainer", "trl.trainer.sft_trainer.SFTTrainer")
_REPLACED_TRAINERS = ("DPOTrainer", "GRPOTrainer", "RewardTrainer")


def check_bases(trainer_class: type, served: type | None) -> None:
    """Refuses a class that derives from a trainer of TRL or sentence-transformers, other than `served`."""
    for base in trainer_class.__mro__:
        library, path = base.__module__.partition(".")[0], f"{base.__module__}.{base.__name__}"
        if library not in ("trl", "sentence_transformers") or not issubclass(base, transformers.Trainer):
            continue
        if base is served or path in _PLAIN_TRAINERS:
            continue
        has_replacement = base.__name__ in _REPLACED_TRAINERS and path.startswith("trl.trainer.")
        raise ValueError(
            f"AdapterTrainerMixin cannot give each adapter its own result in {library}'s {base.__name__}"
            + (f": derive from lora_ops.integrations.trl.{base.__name__} first" if has_replacement else "")
        )


def check_pool(pool: Pool, model: object, peft_config: object) -> None:
    """Refuses a model that is not the pool's, or that the trainer would wrap with PEFT."""
    if not isinstance(pool, Pool):
        raise TypeError(f"pool must come from lora_ops.attach, got {type(pool).__name__}")
    if model is not adapted_model(pool).model or peft_config is not None:
        raise ValueError(
            "model must be the one that the pool is attached to, with no model_init or peft_config"
        )


@contextmanager
def vocabulary_kept(pool: Pool) -> Iterator[None]:
    """Refuses a trainer that resizes the embeddings as it is made, unless it attaches the pool anew."""
    adapted = adapted_model(pool)
    tables = {
        module: len(module.weight) for module in adapted.model.modules() if isinstance(module, nn.Embedding)
    }
    yield
    if adapted_model(pool) is adapted and any(len(table.weight) != rows for table, rows in tables.items()):
        raise ValueError(
            "the trainer resized the embeddings, and no adapter would train or save the new tokens: use "
            "lora_ops.integrations.trl.SFTTrainer, or resize before attach and use trainable_token_indices"
        )


def refuse(settings: Mapping[str, object]) -> None:
    """Raises for the first of these settings, by their descriptions, that is on."""
    if found := [description for description, is_on in settings.items() if is_on]:
        raise ValueError(f"lora-ops cannot train with {found[0]}")


def check(trainer: Any, adapted: TrainableModel) -> None:
    """Refuses the arguments of a trainer that has just been made."""
    args = trainer.args
    refuse(_unsupported(trainer))
    dtypes = {lora.dtype for layer in adapted.targets.values() for lora in layer.loras()}
    for what, dtype in _casts(trainer).items():
        if dtype and dtypes != {dtype}:
            raise ValueError(f"{what} would cast the base under the pool: load the model in {dtype}")
    if adapted.memory.device.type != args.device.type:
        raise ValueError(
            f"the pool is on {adapted.memory.device}, but training is on {args.device}: "
            "move the model before attach"
        )
    metric = args.metric_for_best_model or ""
    if args.greater_is_better and "_loss/" in f"_{metric}":
        raise ValueError(f"the highest {metric} would count as the best: set greater_is_better=False")
    if trainer.learning_rates and trainer.optimizer is not None:
        raise ValueError("learning_rates cannot change an optimiser that is given: set them in its groups")
    last_rate = _LAST_RATES.get(args.lr_scheduler_type)
    if trainer.learning_rates and last_rate in (args.lr_scheduler_kwargs or {}):
        raise ValueError(
            f"one schedule scales all learning_rates, so they cannot all end at {last_rate}: "
            "use cosine_with_min_lr with min_lr_rate"
        )


def _unsupported(trainer: Any) -> dict[str, Any]:
    args, is_fsdp = trainer.args, trainer.is_fsdp_enabled
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    checkpointing = (
        getattr(args, "activation_checkpointing_kwargs", None) or args.gradient_checkpointing_kwargs
    )
    is_ddp, optimizer = args.world_size > 1 and not is_fsdp, getattr(args.optim, "value", args.optim)
    has_dora = any(held.packed.derive for held in trainer._adapted.registry.adapters.values())
    return {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1": is_fsdp and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2,
        "FSDP on an 8-bit bitsandbytes base": is_fsdp and getattr(trainer.model, "is_loaded_in_8bit", False),
        "FSDP and use_dora, whose norms need whole weights": is_fsdp and has_dora,
        "DataParallel (start a process for each GPU)": args.n_gpu > 1,
        "tensor or context parallelism": parallelism and parallelism.non_data_parallel_size > 1,
        "reentrant checkpoints under DDP": is_ddp and (checkpointing or {}).get("use_reentrant"),
        f"{optimizer}, which steps inside the backward pass": optimizer.endswith(("lomo", "layerwise")),
    }


def _casts(trainer: Any) -> dict[str, torch.dtype | None]:
    """Returns the dtype to which each setting would cast the model."""
    policy = trainer.accelerator.state.fsdp_plugin.mixed_precision_policy if trainer.is_fsdp_enabled else None
    return {
        "FSDP": getattr(policy, "param_dtype", None),
        "bf16_full_eval": torch.bfloat16 if trainer.args.bf16_full_eval else None,
        "fp16_full_eval": torch.float16 if trainer.args.fp16_full_eval else None,
    }


def check_rates(rates: Mapping[str, object], trainable: Collection[str]) -> None:
    """Refuses `learning_rates` with an unknown name or a rate that is no finite number."""
    for name, rate in rates.items():
        if name not in trainable:
            raise ValueError(f"learning_rates has {name!r}, but the pool trains {list(trainable)}")
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
            raise ValueError(f"the learning rate of {name!r} must be a finite number from 0 up, got {rate!r}")


def check_differentiable(adapted: TrainableModel) -> None:
    """Refuses a quantised layer that has no gradient for its input. FP8 layers have one through the pool."""
    quantizer = getattr(adapted.model, "hf_quantizer", None)
    if quantizer is None or quantizer.is_trainable:
        return
    for path, module in adapted.model.named_modules():
        is_narrow = any(
            weight.element_size() == 1 or not weight.is_floating_point()
            for weight in module.parameters(False)
        )
        if is_narrow and not isinstance(adapted.layers.get(module), Fp8Linear):
            raise ValueError(
                f"{path} is quantised, and has no gradient for its input. "
                "If it is an FP8 linear layer, have it among the targets of attach"
            )
