"""TRL's `GRPOTrainer`, for all the trainable adapters of a pool at once.

TRL generates a large batch, scores it, shuffles it and trains on slices of it. So a row's adapter is not the
data loader's to tell: it travels with the completions, as one more tensor.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import trl
from torch import Tensor, nn
from torch.utils.data import Subset
from transformers.trainer_utils import has_length
from trl.trainer import grpo_trainer

from lora_ops.integrations.transformers.training import losses, settings
from lora_ops.integrations.transformers.training.attributes import temporarily
from lora_ops.integrations.transformers.training.batches import AdapterBatch, name_of
from lora_ops.integrations.transformers.training.collation import COLUMN, NO_ADAPTER, Inputs
from lora_ops.integrations.transformers.training.trainer import AdapterTrainerMixin
from lora_ops.integrations.trl import rewards
from lora_ops.integrations.trl.buffer import BufferMixin
from lora_ops.integrations.trl.heads import with_adapted_head
from lora_ops.integrations.trl.references import ReferenceMixin
from lora_ops.integrations.trl.vllm_generation import AdapterGeneration, check_servable
from lora_ops.pool.pool import Pool

# For each row: how many completions and tokens its adapter has in the generation batch, over all processes.
_ADAPTER_ROWS, _ADAPTER_TOKENS = "adapter_rows", "adapter_tokens"


@dataclass
class _Generation:
    """A generation batch, while TRL completes and scores it."""

    adapter_ids: Tensor  # of this process's prompts
    completions: list[list[int]] | None = None
    scores: Tensor | None = None  # [all processes' completions, reward functions]


class GRPOTrainer(BufferMixin, ReferenceMixin, trl.GRPOTrainer):
    """TRL's `GRPOTrainer` with `AdapterTrainerMixin`, which lists the further arguments.

    One batch generates for all adapters. Each has its own reward statistics, count of tokens and reference
    policy. Reward functions get the `adapter` column, as they get any other.

    With `use_vllm`, the engine gets each adapter as a LoRA, and `vllm_kwargs` go to its `vllm.LLM`.
    """

    _served_trainer = trl.GRPOTrainer

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *rest: Any,
        pool: Pool,
        vllm_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        settings.refuse(_unsupported(model, args, kwargs))
        self._generation: _Generation | None = None
        self._training_block: ExitStack | None = None  # lasts until the end of the backward pass
        self._reward_log = rewards.RewardLog()
        generation_class = functools.partial(AdapterGeneration, pool, vllm_kwargs or {})
        with temporarily(grpo_trainer, VLLMGeneration=generation_class):
            super().__init__(model, reward_funcs, args, *rest, pool=pool, **kwargs)
        if self.use_vllm:
            for name in self._trainable():
                check_servable(pool, name)
        else:
            # Sampling would raise on the NaN of an adapter that has just diverged, and end the run for all.
            self.generation_config.remove_invalid_values = True

    def _needs_references(self) -> bool:
        return self.beta != 0

    def _with_head(self, model: Any) -> Any:
        return with_adapted_head(model, self._adapted, self.temperature)

    def _collator(self, is_training: bool) -> Any:
        return self.data_collator

    def _get_dataloader(self, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        """Gives a shared evaluation a row for each completion, so that accelerate knows where it ends."""
        if not is_training and self.args.world_size > 1:
            prompts, sampler_of = kwargs.pop("dataset"), kwargs.pop("sampler_fn")
            # TRL has repeated a stream's prompts already.
            rows = Subset(prompts, list(sampler_of(prompts))) if has_length(prompts) else list(prompts)
            kwargs["dataset"] = rows
        return super()._get_dataloader(*args, is_training=is_training, **kwargs)

    def _ids_of_prompts(self, examples: list[Inputs], is_training: bool) -> Tensor:
        """Returns each prompt's adapter. The base generates in place of one that has diverged."""
        index = self._adapter_index(is_training)
        ids = index.ids_of(examples, is_training)
        if ids is None:
            ids = torch.full((len(examples),), index.default_id())
        return self._without_diverged(AdapterBatch({}, ids, ids)).adapter_ids

    @contextmanager
    def _training_run(self) -> Iterator[None]:
        self._reward_log = rewards.RewardLog()
        with super()._training_run():
            yield

    # Generating and scoring

    def _generate_and_score_completions(self, inputs: list[Inputs]) -> dict[str, Any]:
        if self.use_vllm:
            self._finite_adapters()  # vLLM cannot be sent the others
        generation = _Generation(self._ids_of_prompts(inputs, self.model.training))
        self._log_completion_extra(COLUMN, [example.get(COLUMN) for example in inputs])
        with temporarily(self, _generation=generation):
            scored = super()._generate_and_score_completions(inputs)
        rows = scored["completion_ids"].tolist()
        completions = generation.completions or []
        if len(rows) != len(completions) or any(
            row[: len(tokens)] != list(tokens) for row, tokens in zip(rows, completions, strict=True)
        ):
            raise ValueError(
                f"{type(self).__name__} added, dropped or reordered completions before they had their "
                "adapters. Do that in a subclass of lora_ops.integrations.trl.GRPOTrainer, to all of the "
                "batch's tensors"
            )
        return scored | self._by_adapter(generation, scored)

    def _generate(self, prompts: list[Any]) -> Any:
        generation = self._generation
        if generation is None or len(prompts) != len(generation.adapter_ids):
            raise ValueError("these prompts are not the data loader's, so their adapters cannot be told")
        with self._generating_with(generation.adapter_ids):
            generated = super()._generate(prompts)
        generation.completions = generated[1]
        return generated

    def _generating_with(self, adapter_ids: Tensor) -> AbstractContextManager[None]:
        if not self.use_vllm:
            return self._use(adapter_ids)
        return self.vllm_generation.serving([name_of(self._names, entry) for entry in adapter_ids.tolist()])

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs a generation batch on its adapters or their references, a few rows at a time."""
        if self._generation is None:
            return super()._get_per_token_logps_and_entropies(model, *args, **kwargs)
        remaining = self._generation.adapter_ids

        def on_next_rows(**inputs: Any) -> Any:
            nonlocal remaining
            ids, remaining = remaining.tensor_split([len(inputs["input_ids"])])
            with self._references.use(self._names, ids) if model is self.ref_model else self._use(ids):
                return self._with_head(self.model)(**inputs)

        return super()._get_per_token_logps_and_entropies(on_next_rows, *args, **kwargs)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        scores = super()._calculate_rewards(*args, **kwargs)
        if self._generation is not None:
            self._generation.scores = scores
        return scores

    def _by_adapter(self, generation: _Generation, scored: Inputs) -> dict[str, Tensor]:
        """Notes each adapter's rewards, and returns the rows' tensors that TRL computes over all adapters."""
        assert generation.scores is not None
        assert generation.completions is not None
        device = self.args.device
        token_counts = (scored["completion_mask"] * scored.get("tool_mask", 1)).sum(1).cpu()
        lengths = torch.tensor([len(tokens) for tokens in generation.completions])
        local = torch.stack([generation.adapter_ids, token_counts, lengths], 1)
        ids, token_counts, lengths = self.accelerator.gather(local.to(device)).cpu().T
        if not self.model.training and (remainder := self._remainder()):
            ids[remainder:] = NO_ADAPTER
        scores, weights = generation.scores.cpu(), self.reward_weights.cpu()
        normalises_first = self.multi_objective_aggregation == "normalize_then_sum"
        is_batch_scaled = normalises_first or self.scale_rewards == "batch"
        group_size = self.num_generations if self.model.training else self.num_generations_eval
        advantages, rows, tokens = torch.zeros(3, len(ids))
        for adapter_id in ids.unique().tolist():
            is_chosen = ids == adapter_id
            rows[is_chosen], tokens[is_chosen] = float(is_chosen.sum()), float(token_counts[is_chosen].sum())
            if is_batch_scaled and adapter_id != NO_ADAPTER:
                advantages[is_chosen] = rewards.batch_scaled_advantages(
                    scores[is_chosen], weights, group_size, normalises_first
                )
        self._reward_log.add(ids, scores, lengths)
        columns = {COLUMN: ids, _ADAPTER_ROWS: rows, _ADAPTER_TOKENS: tokens}
        if is_batch_scaled:
            columns["advantages"], logged = advantages, self._logs["advantages"]
            for back in range(1, min(len(logged), len(ids)) + 1):
                logged[-back] = float(advantages[-back])
        process = self.accelerator.process_index
        return {key: column.split(len(local))[process].to(device) for key, column in columns.items()}

    def _log_adapter_metrics(self, mode: str) -> None:
        super()._log_adapter_metrics(mode)
        by_adapter = self._reward_log.take(self.reward_weights.cpu(), self.reward_func_names)
        for adapter_id, found in by_adapter.items():
            for key, value in found.items():
                self._metrics[mode][f"{key}/{self._names[adapter_id]}"].append(value)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with temporarily(self, _reward_log=rewards.RewardLog()):
            return super().evaluation_loop(*args, **kwargs)

    # Losses

    def _counts_in_step(self, step_batches: list[Any]) -> Tensor:
        """Returns, for each adapter, how many of a step's batches are slices of a generation that has it."""
        rows = torch.zeros(len(step_batches), len(self._names))
        for counts, examples in zip(rows, step_batches, strict=True):
            ids = self._ids_of_prompts(examples, is_training=True)
            counts += losses.sums_by_adapter(torch.ones(len(ids)), ids, len(counts))
        return (self._sum_over_processes(rows) > 0).sum(0).float()

    def _counts_in(self, batch: AdapterBatch) -> Tensor:
        """Counts each adapter's rows: in training, as a share of what an average batch has of it."""
        units = torch.ones(len(batch.adapter_ids))
        if self._item_weights is not None:
            units = self.args.steps_per_generation / batch.inputs[_ADAPTER_ROWS].cpu()
        return losses.sums_by_adapter(units, batch.adapter_ids, len(self._names))

    def _step_losses(self) -> dict[str, float]:
        """Leaves out the adapters whose completions all fell to the generation's other steps."""
        counts = dict(zip(self._names, self._sum_over_processes(self._item_counts).tolist(), strict=False))
        return {name: loss for name, loss in super()._step_losses().items() if counts[name]}

    def _sum_of_part(self, model: Any, adapter_id: int, part: AdapterBatch, counts: Tensor) -> Tensor:
        inputs = part.inputs | {"num_items_in_batch": part.inputs[_ADAPTER_TOKENS][0]}
        return super()._sum_of_part(model, adapter_id, part._replace(inputs=inputs), counts)

    @contextmanager
    def _alone(self, part: AdapterBatch) -> Iterator[dict[str, list[float]]]:
        """Shows TRL the adapter's completions as spread over equal processes, of which this part is one.

        A loss that divides by the generation batch's tokens then takes this part's share of them.
        """
        shares = float(part.inputs[_ADAPTER_ROWS][0]) / len(part.adapter_ids)
        with super()._alone(part) as metrics, temporarily(self.args, steps_per_generation=1):
            self.accelerator.num_processes = shares
            yield metrics

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not self._step_batches:
            self._step_counts = self._counts_in_step([inputs])
        with ExitStack() as block, temporarily(self, _training_block=block):
            loss = super(AdapterTrainerMixin, self).training_step(model, inputs, num_items_in_batch)
        return loss / max(1, int(self._step_counts.count_nonzero()))

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return super(AdapterTrainerMixin, self).prediction_step(*args, **kwargs)

    def _loss_of_adapters(self, model: nn.Module, inputs: Inputs, *args: Any, **kwargs: Any) -> Any:
        if self._batch is None and not inputs.keys() >= {COLUMN, _ADAPTER_ROWS, _ADAPTER_TOKENS}:
            raise ValueError(
                f"{type(self).__name__} made a batch without the tensors that tell its rows' adapters: keep "
                "all that _generate_and_score_completions returns"
            )
        if self._batch is None and self._training_block is not None:
            batch = self._batch_of(inputs, is_training=True)
            if strays := [self._names[entry] for entry in batch.adapters() if not self._step_counts[entry]]:
                raise ValueError(
                    f"this step has completions of {strays}, whose prompts are not in its generation batch, "
                    "so their loss cannot be weighed"
                )
            self._training_block.enter_context(self._running(batch, self._step_weights(self._step_counts)))
            inputs = batch.inputs
        return super()._loss_of_adapters(model, inputs, *args, **kwargs)


def _unsupported(model: Any, args: Any, options: Inputs) -> dict[str, object]:
    """Returns whether each mode is on in which the adapters would be mixed up or tied together."""
    modes = {name: options.get(name) for name in ("tools", "environment_factory")}
    if args is None:
        return modes
    with_vllm = {
        "vllm_mode='server': use 'colocate'": args.vllm_mode != "colocate",
        "vllm_tensor_parallel_size above 1": args.vllm_tensor_parallel_size > 1,
        "vllm_enable_sleep_mode, which discards the base": args.vllm_enable_sleep_mode,
        "use_vllm on several processes": args.world_size > 1,
        "use_vllm on a quantised base": getattr(model, "is_quantized", False),
    }
    return (
        modes
        | (with_vllm if args.use_vllm else {})
        | {
            "use_transformers_continuous_batching": args.use_transformers_continuous_batching,
            "use_adaptive_entropy, whose one controller all adapters would share": args.use_adaptive_entropy,
            "top_entropy_quantile on several processes": args.world_size > 1
            and args.top_entropy_quantile < 1,
            "cast_lm_head_to_fp32, which would cast the base under the pool": args.cast_lm_head_to_fp32,
        }
    )
