"""vLLM's calling convention, turned into the arguments of the ops in ops.py."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fake_impls import checks
from lora_ops.core.arguments import require_tensors
from lora_ops.integrations.engine.slots import TokenSlots
from lora_ops.integrations.vllm import ops  # noqa: F401  (defines the ops)

MetaArgs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


class LoRAKernelMeta:
    """Each token's slot, and a routing of them, at addresses that never change. Create it with `make`.

    Of the fields of vLLM's class it has only `token_lora_mapping`.
    """

    def __init__(self, max_loras: int, max_num_tokens: int, device: torch.device | str) -> None:
        if not 1 <= max_loras <= checks.MAX_SLOTS:
            raise ValueError(f"max_loras must be 1 to {checks.MAX_SLOTS} for lora-ops, got {max_loras}")
        if max_num_tokens < 0:
            raise ValueError(f"max_num_tokens must be 0 or more, got {max_num_tokens}")
        self._tokens = TokenSlots(max_loras, max_num_tokens, device)
        # Fills the places of arguments that the ops do not need. `_require_ours` knows them by it.
        self._nothing = self._tokens.slots.new_empty(0)

    @staticmethod
    def make(
        max_loras: int,
        max_num_tokens: int,
        device: torch.device | str,
        captured_lora_counts: list[int] | None = None,
    ) -> "LoRAKernelMeta":
        """No token has an adapter yet. `captured_lora_counts` has no effect: one graph serves all counts."""
        return LoRAKernelMeta(max_loras, max_num_tokens, device)

    @property
    def token_lora_mapping(self) -> Tensor:
        """[max_num_tokens]: each row's slot. A copy, since a write would leave the routing behind."""
        return self._tokens.slots.clone()

    def prepare_tensors(self, token_lora_mapping: Tensor) -> None:
        """Take each token's slot, or -1, without a sync. Rows past these tokens have no adapter."""
        require_tensors(token_lora_mapping=token_lora_mapping)
        checks.ids("token_lora_mapping", token_lora_mapping)
        slots = self._tokens.slots
        if token_lora_mapping.dim() != 1 or token_lora_mapping.shape[0] > slots.shape[0]:
            raise ValueError(
                f"token_lora_mapping must be [T] with T up to max_num_tokens = {int(slots.shape[0])}, "
                f"got {checks.shape_of(token_lora_mapping)}"
            )
        self._tokens.assign(token_lora_mapping)

    def meta_args(self, token_nums: int, specialize_active_lora: bool) -> MetaArgs:
        """The seven arguments of a call on `token_nums` rows. They follow later calls of `prepare_tensors`.

        `specialize_active_lora` has no effect: idle slots cost nothing.
        """
        tokens, nothing = self._tokens, self._nothing
        # `is_idle` stays False, for a caller who would skip the calls on it.
        return tokens.slots[:token_nums], tokens.routing, nothing, nothing, nothing, tokens.is_idle, nothing


def lora_shrink(
    inputs: Tensor,
    lora_a_weights: Sequence[Tensor],
    output_tensor: Tensor,
    token_lora_mapping: Tensor,
    token_indices_sorted_by_lora_ids: Tensor,
    num_tokens_per_lora: Tensor,
    lora_token_start_loc: Tensor,
    lora_ids: Tensor,
    no_lora_flag_cpu: Tensor,
    num_active_loras: Tensor,
    scaling: float,
    split_k_reduction: str = "atomic",
) -> None:
    """`output_tensor[s, t] = scaling * lora_a_weights[s][slot of t] @ inputs[t]`, or zero with no adapter.

    inputs: [T, K]. lora_a_weights: S tensors [L, R, K] or [L, 1, R, K]. output_tensor: [S, T, R].
    The seven arguments after it are `LoRAKernelMeta.meta_args(T, ...)`.
    Under either `split_k_reduction` the sums have a fixed order.
    """
    if split_k_reduction not in ("atomic", "kernel"):
        raise ValueError(f"split_k_reduction must be 'atomic' or 'kernel', got {split_k_reduction!r}")
    require_tensors(inputs=inputs, output_tensor=output_tensor)
    a = weights_of("lora_a_weights", lora_a_weights)
    checks.no_gradient(inputs=inputs, lora_a_weights=a, output_tensor=output_tensor)
    _require_ours(lora_ids)
    routing = token_indices_sorted_by_lora_ids
    torch.ops.lora_vllm._shrink.default(output_tensor, inputs, a, token_lora_mapping, routing, scaling)


def lora_expand(
    inputs: Tensor,
    lora_b_weights: Sequence[Tensor],
    output_tensor: Tensor,
    token_lora_mapping: Tensor,
    token_indices_sorted_by_lora_ids: Tensor,
    num_tokens_per_lora: Tensor,
    lora_token_start_loc: Tensor,
    lora_ids: Tensor,
    no_lora_flag_cpu: Tensor,
    num_active_loras: Tensor,
    offset_start: int = 0,
    add_inputs: bool = False,
) -> None:
    """`output_tensor[t, offset_start + columns of slice s] = lora_b_weights[s][slot of t] @ inputs[s, t]`.

    With `add_inputs` it is +=. Either way, a row with no adapter stays as it was.
    inputs: [S, T, R]. lora_b_weights: S tensors [L, N_s, R] or [L, 1, N_s, R].
    output_tensor: [T, offset_start + N or more]. The three may differ in dtype.
    """
    require_tensors(inputs=inputs, output_tensor=output_tensor)
    b = weights_of("lora_b_weights", lora_b_weights)
    checks.no_gradient(inputs=inputs, lora_b_weights=b, output_tensor=output_tensor)
    _require_ours(lora_ids)
    routing = token_indices_sorted_by_lora_ids
    torch.ops.lora_vllm._expand.default(
        output_tensor, inputs, b, token_lora_mapping, routing, offset_start, add_inputs
    )


def weights_of(name: str, stacked: Sequence[Tensor]) -> list[Tensor]:
    """Returns views without the dimension of 1 that vLLM's layers put after the slots."""
    if not isinstance(stacked, list | tuple) or not all(isinstance(matrix, Tensor) for matrix in stacked):
        raise TypeError(f"{name} must be a list or tuple of tensors, got {type(stacked).__name__}")
    weights = [matrix.squeeze(1) if matrix.dim() == 4 else matrix for matrix in stacked]
    checks.dimensions(name, weights, "rows, columns", has_experts=False)
    return weights


def _require_ours(lora_ids: Tensor) -> None:
    """Refuses the arguments of vLLM's class, whose mapping keeps an earlier batch's slots on the padding."""
    require_tensors(lora_ids=lora_ids)
    if lora_ids.shape != (0,):
        raise ValueError(
            "the arguments from token_lora_mapping to num_active_loras must be meta_args of "
            "lora_ops.integrations.vllm.LoRAKernelMeta, not of vLLM's class: import that name from there too"
        )
