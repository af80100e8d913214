"""Stand-ins for the calls that make a `ContinuousBatchingManager` and add requests to it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lora_ops.integrations.transformers.continuous_batching import prefixes
from lora_ops.integrations.transformers.continuous_batching.steps import Steps
from lora_ops.integrations.transformers.continuous_batching.turns import TICKET, Ticket, Turns, tickets_for
from lora_ops.pool import patches
from lora_ops.pool.calls import Method, request_of
from lora_ops.pool.choice.request import Request
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.families import Family
from lora_ops.pool.model import AdaptedModel


class ContinuousBatching(Family):
    def prepare(self, model: nn.Module) -> None:
        # A manager that was kept from before has graphs without the adapters.
        for module in model.modules():
            if hasattr(module, "init_continuous_batching"):
                module.destroy_cached_continuous_batching_manager()  # type: ignore[operator]

    def install(self, adapted: AdaptedModel) -> None:
        for module in adapted.model.modules():
            if hasattr(module, "init_continuous_batching"):
                adapted.wrap(module, "generate_batch", _generate_batch, None)
                adapted.wrap(module, "init_continuous_batching", _init_continuous_batching, None)


class _Prompt(list[int]):
    """Tokens that keep their ticket while transformers sorts the prompts."""

    def __init__(self, tokens: Sequence[int], ticket: Ticket) -> None:
        super().__init__(tokens)
        self.ticket = ticket


def _prompts(selection: Selection, inputs: Sequence[Sequence[int]], adapter_names: Any) -> Sequence[Any]:
    if all(isinstance(tokens, _Prompt) for tokens in inputs):
        return inputs
    tickets = tickets_for(selection, request_of(adapter_names) or selection.request(), len(inputs))
    return [_Prompt(tokens, ticket) for tokens, ticket in zip(inputs, tickets, strict=True)]


def _generate_batch(
    selection: Selection,
    method: Method,
    _: None,
    /,
    inputs: Any,
    *args: Any,
    adapter_names: Any = None,
    **kwargs: Any,
) -> Any:
    """Also stands in for `add_requests`. `generate_batch` would log our errors, so they come before it."""
    return method(_prompts(selection, inputs, adapter_names), *args, **kwargs)


def _init_continuous_batching(
    selection: Selection, method: Method, _: None, /, *args: Any, **kwargs: Any
) -> Any:
    manager = method(*args, **kwargs)
    if "add_request" not in vars(manager):  # It may be the model's cached one.
        _Manager(selection, manager)
    return manager


class _Manager:
    """Our part of one manager, which it keeps alive."""

    def __init__(self, selection: Selection, manager: Any) -> None:
        self._selection, self._manager, self._turns = selection, manager, Turns(selection)
        patches.wrap(manager, "add_requests", _generate_batch, selection, None)
        patches.surround(manager, "add_request", self._add_request)
        patches.surround(manager, "_run_generation_loop", self._run_loop)
        patches.surround(manager.output_router, "deliver_batch", self._deliver)
        patches.surround(manager.logit_processor, "check_kwargs", _check_without_ticket)
        # The second name is that of transformers 5.17.
        name = (
            "_get_batch_processor" if hasattr(manager, "_get_batch_processor") else "_create_batch_processor"
        )
        patches.surround(manager, name, self._processor)

    def _add_request(
        self, method: Method, input_ids: Sequence[int], *args: Any, adapter_names: Any = None, **kwargs: Any
    ) -> Any:
        (prompt,) = _prompts(self._selection, [input_ids], adapter_names)
        return method(list(prompt), *args, **kwargs, **{TICKET: prompt.ticket})

    def _processor(self, method: Method) -> Any:
        # It tries the model out on batches of its own.
        processor = self._selection.run(method, Request.of(None))
        # transformers 5.17 has just cleared the inputs, on a stream that the first batch does not wait for.
        if processor.model_device.type == "cuda":
            torch.cuda.current_stream(processor.model_device).synchronize()
        if "compute_batch" not in vars(processor.model_runner):
            Steps(self._selection, self._turns, processor)
            prefixes.keep_apart(processor.cache, processor.scheduler)
        return processor

    def _run_loop(self, method: Method, *args: Any, **kwargs: Any) -> None:
        queues = self._selection.scheduler.queues
        try:
            queues.add(self)
            method(*args, **kwargs)
        finally:
            self._turns.release()
            queues.discard(self)

    def _deliver(self, method: Method, outputs: list[Any]) -> None:
        """Whoever gets an adapter's last result can unload it at once."""
        processor = self._manager.batch_processor
        if processor is not None and any(output.is_finished() for output in outputs):
            self._turns.release(processor.scheduler)
        method(outputs)


def _check_without_ticket(method: Method, options: dict[str, Any]) -> None:
    method({name: value for name, value in options.items() if name != TICKET})
