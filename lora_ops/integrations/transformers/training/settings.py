"""Refuses the settings and models with which a trainer could not give each adapter its own result."""

import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import torch

from lora_ops.pool.layers.fp8 import Fp8Linear
from lora_ops.pool.training.model import TrainableModel

# These turn their last rate into a share of `args.learning_rate`.
_LAST_RATES = {"cosine_with_min_lr": "min_lr", "cosine_warmup_with_min_lr": "min_lr", "polynomial": "lr_end"}


def check(trainer: Any, adapted: TrainableModel) -> None:
    args = trainer.args
    if found := [what for what, is_on in _unsupported(trainer).items() if is_on]:
        raise ValueError(f"lora-ops cannot train with {found[0]}")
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
    return {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1": is_fsdp and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2,
        "FSDP on an 8-bit bitsandbytes base": is_fsdp and getattr(trainer.model, "is_loaded_in_8bit", False),
        "DataParallel (start a process for each GPU)": args.n_gpu > 1,
        "tensor or context parallelism": parallelism and parallelism.non_data_parallel_size > 1,
        "reentrant checkpoints under DDP": is_ddp and (checkpointing or {}).get("use_reentrant"),
        f"{optimizer}, which steps inside the backward pass": optimizer.endswith(("lomo", "layerwise")),
    }


def _casts(trainer: Any) -> dict[str, torch.dtype | None]:
    policy = trainer.accelerator.state.fsdp_plugin.mixed_precision_policy if trainer.is_fsdp_enabled else None
    return {
        "FSDP": getattr(policy, "param_dtype", None),
        "bf16_full_eval": torch.bfloat16 if trainer.args.bf16_full_eval else None,
        "fp16_full_eval": torch.float16 if trainer.args.fp16_full_eval else None,
    }


def check_rates(rates: Mapping[str, object], trainable: Collection[str]) -> None:
    for name, rate in rates.items():
        if name not in trainable:
            raise ValueError(f"learning_rates has {name!r}, but the pool trains {list(trainable)}")
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
            raise ValueError(f"the learning rate of {name!r} must be a finite number from 0 up, got {rate!r}")


def check_differentiable(adapted: TrainableModel) -> None:
    """The pool has a gradient for FP8 layers, which their own forward lacks."""
    quantizer = getattr(adapted.model, "hf_quantizer", None)
    if quantizer is None or quantizer.is_trainable:
        return
    for path, module in adapted.model.named_modules():
        is_narrow = any(
            own.element_size() == 1 or not own.is_floating_point() for own in module.parameters(False)
        )
        if is_narrow and not isinstance(adapted.layers.get(module), Fp8Linear):
            raise ValueError(
                f"{path} is quantised, and has no gradient for its input. "
                "If it is an FP8 linear layer, have it among the targets of attach"
            )
