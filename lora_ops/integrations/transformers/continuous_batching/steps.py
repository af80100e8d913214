"""Runs the steps of one `ContinuousBatchProcessor`, each token with the slots of its request."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lora_ops.integrations.transformers.continuous_batching.turns import TICKET, Turn, Turns, ticket_of
from lora_ops.pool import patches
from lora_ops.pool.choice import blends
from lora_ops.pool.choice.choice import Choice
from lora_ops.pool.choice.request import NO_ADAPTER, Request
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.store.memory import SlotBuffer

Method = Callable[..., Any]

_BASE = Request.of(None)


class Steps:
    """The processor's CUDA graphs read this object's slot table, which is written before each replay."""

    def __init__(self, selection: Selection, turns: Turns, processor: Any) -> None:
        self._selection, self._turns, self._processor = selection, turns, processor
        self._table = selection.new_table()
        self._batch: list[Any] = []  # transformers' `FutureRequestState`s
        # These only grow, since a graph runs the layers, and blends as wide, as were known at its capture.
        self._used: frozenset[SlotBuffer] = frozenset()
        self._paths: dict[str, None] = {}
        self._width = 0
        self._include(selection.pager.used)

        inputs, scheduler, runner = processor.inputs_and_outputs, processor.scheduler, processor.model_runner
        patches.surround(scheduler, "clear_cancelled_requests", self._take_turns)
        patches.surround(scheduler, "_get_waiting_candidates", _those_with_turns)
        patches.surround(inputs, "prepare_batch_tensors", self._note_batch)
        patches.surround(runner, "compute_batch", self._compute)
        patches.surround(runner, "_capture_graph", self._capture)
        for graphs in [pair.device_io for pair in getattr(inputs, "io_pairs", ())] or [inputs]:
            patches.surround(graphs, "_get_graph_key", self._graph_key)

    def _take_turns(self, clear_cancelled_requests: Method) -> Any:
        """transformers calls this before it schedules a batch, and while it is idle."""
        cancelled, scheduler = clear_cancelled_requests(), self._processor.scheduler
        self._turns.release(scheduler)
        for state, error in self._turns.admit(scheduler.waiting_requests.values()):
            del scheduler.waiting_requests[state.request_id]
            scheduler.waiting_requests_order.remove(state.request_id)
            self._processor._handle_request_error(error, state)
        return cancelled

    def _note_batch(self, method: Method, requests_in_batch: list[Any], *args: Any, **kwargs: Any) -> None:
        self._batch = requests_in_batch
        method(requests_in_batch, *args, **kwargs)

    def _compute(self, method: Method, model: Any, batch_data: Any) -> None:
        choice = self._choice(batch_data["input_ids"].shape[1])
        self._batch = []
        stream = self._processor.inputs_and_outputs.compute_stream
        if stream is not None and not self._processor.use_async_batching:
            # transformers has written the inputs on this thread's stream, and does not wait for them.
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        # On the stream of the step, since the one before it may still be reading the table.
        with torch.cuda.stream(stream):
            self._selection.run_with(self._table, choice, functools.partial(method, model, batch_data))

    def _capture(self, method: Method, *args: Any) -> None:
        """Another thread's `load` or `use` would wait for the captured stream, which ends a capture."""
        with self._selection.scheduler.lock:
            method(*args)

    def _graph_key(self, method: Method) -> tuple[int, ...]:
        return *method(), len(self._used), self._width

    def _choice(self, tokens: int) -> Choice:
        """The padding, and the requests that transformers makes up to warm up with, get no adapter."""
        by_turn: dict[Turn | None, int] = {None: NO_ADAPTER}
        tables: list[torch.Tensor] = []
        entries: list[int] = []
        for future in self._batch:
            turn = ticket_of(future.state).turn if TICKET in future.state.logit_processor_kwargs else None
            if turn is not None and turn not in by_turn:
                chosen = turn.call.choice
                by_turn[turn] = int(chosen.entries) if chosen.blends is None else blends.FIRST - len(tables)
                tables += [] if chosen.blends is None else [chosen.blends]
                self._include(chosen.used)
            entries += [by_turn[turn]] * future.query_length
        self._width = len(self._selection.memory.blend_columns)
        return Choice(
            torch.tensor([entries + [NO_ADAPTER] * (tokens - len(entries))], dtype=torch.int32, device="cpu"),
            is_single=False,
            is_uniform=False,
            has_index=True,
            used=self._used,
            paths=self._paths,
            blends=torch.cat(tables) if tables else None,
            width=self._width,
            request=_BASE,
        )

    def _include(self, used: frozenset[SlotBuffer]) -> None:
        if used is not self._used and not used <= self._used:
            self._used = used if used >= self._used else used | self._used
            self._paths = dict.fromkeys(buffer.path for buffer in self._used)


def _those_with_turns(waiting_candidates: Callable[[], Iterable[Any]]) -> list[Any]:
    return [state for state in waiting_candidates() if ticket_of(state).turn is not None]
