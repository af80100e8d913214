"""Tells what kind of layer a module is, or why it cannot be adapted, and chooses the layers to adapt."""

import inspect
import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from fake_impls import checks
from lora_ops.pool.layers import fp8, parents
from lora_ops.pool.layers.base import Layer
from lora_ops.pool.layers.embedding import Embedding
from lora_ops.pool.layers.experts import DOWN, Experts, first_weight, is_fp8, weight_scale
from lora_ops.pool.layers.linear import Conv1D, Linear, OwnForward, Router
from lora_ops.pool.layers.replaced import Replaced
from lora_ops.pool.peft.patterns import Pattern, targets_budget

ALL_LINEAR = "all-linear"


class Obstacle(ValueError):
    """Why a module cannot be adapted."""


def layer_at(model: nn.Module, path: str, max_rank: int) -> Layer:
    """A layer that takes LoRA. It changes nothing until a pool installs it."""
    module: Any = model.get_submodule(path)
    kind, is_leaf = type(module).__name__, not any(module.children())
    if hasattr(module, "_apply_gate"):
        _check_experts(module)
        _check_experts_forward(module, model.get_submodule(path.rpartition(".")[0]))
        dtype = _activations_dtype(module, model) if is_fp8(module) else module.down_proj.dtype
        return Experts(path, module, max_rank, dtype)
    if "experts" in path.split("."):
        raise Obstacle("only the fused experts of transformers are supported")
    if isinstance(module, nn.Embedding):
        _check_embedding(module, path)
        return Embedding(path, module, max_rank)
    _check_called(model, path)
    weight = getattr(module, "weight", None)
    # compressed-tensors keeps the class, and quantises in a forward that it puts on the instance.
    is_compressed = hasattr(module, "quantization_scheme")
    if type(module).forward is nn.Linear.forward and _is_plain(weight) and not is_compressed:
        _check_weight(weight)
        return Linear(path, module, max_rank)
    if isinstance(module, nn.Linear) and kind.endswith("Router") and _is_plain(weight):
        _check_weight(weight)
        return Router(path, module, max_rank)
    if isinstance(module, nn.Linear) or (
        is_leaf and hasattr(module, "in_features") and hasattr(module, "out_features")
    ):
        _check_present(*module.parameters(), *module.buffers())
        quantised = fp8.Fp8Linear if fp8.is_known(module) else OwnForward
        return quantised(path, module, max_rank, _activations_dtype(module, model))
    if (
        is_leaf
        and isinstance(weight, Tensor)
        and weight.dim() == 2
        and kind.endswith(("Conv1D", "Router", "Gate"))
    ):
        _check_weight(weight)
        return (Conv1D if kind == "Conv1D" else Router)(path, module, max_rank)
    raise Obstacle(f"{kind} is no linear layer, embedding, router or set of experts")


def replaceable_at(model: nn.Module, path: str, max_rank: int) -> Layer:
    """A layer for a module whose tensors an adapter replaces."""
    try:
        return layer_at(model, path, max_rank)
    except Obstacle:
        module = model.get_submodule(path)
        # One that holds others would be run as a whole, without their adapters.
        if (
            any(module.children())
            or isinstance(module, (nn.Linear, nn.Embedding))
            or "experts" in path.split(".")
        ):
            raise
    if len(inspect.signature(module.forward).parameters) != 1 or (
        "forward" in vars(module) and not hasattr(module, "_hf_hook")
    ):
        raise Obstacle(f"{type(module).__name__} is not a plain function of one tensor")
    _check_present(*module.parameters(), *module.buffers())
    return Replaced(path, module)


def _check_called(model: nn.Module, path: str) -> None:
    parent_path, _, name = path.rpartition(".")
    parent, module = model.get_submodule(parent_path), model.get_submodule(path)
    kind, mentions = type(parent), parents.mentions_of(parent)
    # A module that has a second parent may be called by that one.
    if name in mentions.read - mentions.called and hasattr(module, "in_features"):
        owners = sum(own is module for _, own in model.named_modules(remove_duplicate=False))
        if owners == 1:
            raise Obstacle(f"{kind.__name__} reads its weight without calling it")
    if issubclass(kind, nn.MultiheadAttention):
        raise Obstacle("nn.MultiheadAttention reads its weight without calling it")


def _is_plain(weight: object) -> bool:
    return type(weight) in (nn.Parameter, Tensor)


def _check_present(*tensors: Tensor) -> None:
    if not tensors:
        raise Obstacle("it has no weights")
    if any(tensor.is_meta or nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise Obstacle("its weight is offloaded, on the meta device, or not made yet")


def _check_weight(weight: Any) -> None:
    if not _is_plain(weight):
        raise Obstacle(f"its weight is a {type(weight).__name__}, not a plain tensor")
    if weight.dtype not in checks.FLOAT_DTYPES:
        raise Obstacle(f"its weight is {weight.dtype}, not float16, bfloat16 or float32")
    _check_present(weight)


def _check_embedding(module: nn.Embedding, path: str) -> None:
    if type(module).forward is not nn.Embedding.forward and not hasattr(module, "embed_scale"):
        raise Obstacle(f"{type(module).__name__} has a forward of its own")
    if module.max_norm is not None or module.scale_grad_by_freq:
        raise Obstacle("it has a max_norm or scale_grad_by_freq")
    if re.search(r"relative|distance|(^|_)rel_", path.rpartition(".")[2]):
        raise Obstacle("its ids are distances between positions, which all sequences share")
    _check_weight(module.weight)


def _check_experts(module: Any) -> None:
    if not all(hasattr(module, name) for name in (first_weight(module), DOWN, "is_transposed", "has_bias")):
        raise Obstacle(f"{type(module).__name__} does not hold its experts in the usual way")
    for name in (first_weight(module), DOWN):
        weight = getattr(module, name)
        if not (is_fp8(module) and _is_plain(weight)):
            _check_weight(weight)
            continue
        _check_present(weight)
        if weight_scale(module, name) is None:
            raise Obstacle("FP8 experts need dynamic activations, and scales by tensor or by 128 x 128 block")
    if getattr(module, "has_post_expert_norm", False) or getattr(module, "_is_expert_parallel", False):
        raise Obstacle("experts with a norm of their own, or spread over processes, are not supported")
    if len(module.down_proj) > checks.MAX_EXPERTS:
        raise Obstacle(f"it has more than {checks.MAX_EXPERTS} experts")


def _check_experts_forward(module: nn.Module, parent: nn.Module) -> None:
    """`moe` runs in place of the forward that `use_experts_implementation` gives the class."""
    if (
        getattr(parents.forward_of(module), "__globals__", {}).get("__name__")
        != "transformers.integrations.moe"
    ):
        raise Obstacle(f"{type(module).__name__} has a forward of its own, which adapters would bypass")
    if parents.has_another_forward(parent):
        raise Obstacle(f"the forward of {type(parent).__name__} was replaced, and may not call its experts")


def _activations_dtype(module: nn.Module, model: nn.Module) -> torch.dtype:
    """A quantised weight does not tell, but the model's other weights do. Scales may be in float32."""
    for owner in (module, model):
        for name, parameter in owner.named_parameters():
            is_matrix = (
                _is_plain(parameter) and parameter.dim() > 1 and "scale" not in name.rpartition(".")[2]
            )
            if is_matrix and parameter.dtype in checks.FLOAT_DTYPES:
                return parameter.dtype
    return getattr(module, "compute_dtype", None) or torch.float32


def select(model: nn.Module, targets: str | Collection[str] | None, max_rank: int) -> list[Layer]:
    """The layers that `targets` names; for None, all that can be adapted."""
    paths = [path for path, _ in model.named_modules() if path]
    layers: dict[str, Layer] = {}
    if targets == ALL_LINEAR:
        paths = [path for path in paths if is_inner_linear(model, model.get_submodule(path))]
    if targets is None or targets == ALL_LINEAR:
        left_out: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            try:
                layers[path] = layer_at(model, path, max_rank)
            except Obstacle as reason:
                if _has_matrix(model.get_submodule(path)):
                    left_out[str(reason)].append(path)
        listing = "".join(f"\n  {_abridged(own)}: {reason}" for reason, own in left_out.items())
        if not layers:
            raise ValueError(f"{type(model).__name__} contains no layer that can be adapted{listing}")
        if left_out:
            warnings.warn(
                f"attach left out these layers; give targets to silence this:{listing}", stacklevel=3
            )
        return list(layers.values())
    for path, target in matching(paths, targets, "module of the model").items():
        try:
            layers[path] = layer_at(model, path, max_rank)
        except Obstacle as reason:
            raise ValueError(f"target {target!r} cannot be adapted at {path}: {reason}") from None
    return list(layers.values())


def is_inner_linear(model: nn.Module, module: nn.Module) -> bool:
    """PEFT's "all-linear" leaves out the embeddings and the head."""
    return not (
        isinstance(module, nn.Embedding) or module is getattr(model, "get_output_embeddings", lambda: None)()
    )


def _has_matrix(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    is_matrix = isinstance(weight, Tensor) and (nn.parameter.is_lazy(weight) or weight.dim() > 1)
    return is_matrix or hasattr(module, "_apply_gate") or hasattr(module, "in_features")


def _abridged(paths: Collection[str]) -> str:
    """Paths that differ only in their numbers stand as one, with a star and a count."""
    groups: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        groups[re.sub(r"\b\d+\b", "*", path)].append(path)
    return ", ".join(f"{name} ({len(own)})" if len(own) > 1 else own[0] for name, own in groups.items())


def matching(paths: Collection[str], targets: str | Collection[str], what: str) -> dict[str, str]:
    """The paths that the targets name, in their own order, and the target that names each."""
    found: dict[str, str] = {}
    for target, pattern in _patterns(targets).items():
        matches = dict.fromkeys(filter(pattern.fullmatch, paths), target)
        if not matches:
            hint = ": a string must match whole paths, and a list takes tails" * isinstance(targets, str)
            raise ValueError(f"target {target!r} matches no {what}{hint}")
        found |= matches
    return {path: found[path] for path in paths if path in found}


def _patterns(targets: str | Collection[str]) -> dict[str, Pattern | re.Pattern[str]]:
    """As in PEFT, a string is a regular expression for whole paths, and a list holds paths or their tails."""
    if isinstance(targets, str):
        return {targets: Pattern("targets", targets, targets_budget())}
    if not isinstance(targets, Collection) or not all(isinstance(target, str) for target in targets):
        raise TypeError(f"targets must be None, a string or a list of strings, got {targets!r}")
    if not targets:
        raise ValueError("targets is empty: name at least one layer, or pass None for all")
    return {target: re.compile(rf"(?:.*\.)?{re.escape(target)}") for target in targets}
