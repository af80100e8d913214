"""Which slot each row of a layer's input uses."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.functional import route
from lora_ops.pool import torch_internals
from lora_ops.pool.choice import blends
from lora_ops.pool.choice.choice import Gathered
from lora_ops.pool.choice.inputs import Media, PassInputs, Prompts
from lora_ops.pool.choice.request import NO_ADAPTER
from lora_ops.pool.choice.table import SlotTable, blends_in, sequence_slots, token_slots, watched_copy
from lora_ops.pool.store.memory import SlotBuffer

_ADVICE = "Use one name for the whole batch, or adapters that leave this layer alone"


class Rows:
    """The rows of a layer's input: `length` of them for each of its `sequences` in turn.

    They fall into equal runs, one for each of `slots`: a run is a sequence, or with `is_by_token` a token.
    A run with a blend has the slot -1, since its adapters have nothing but LoRA.
    """

    def __init__(
        self,
        slots: Tensor,
        sequences: int,
        length: int,
        num_slots: int,
        is_by_token: bool,
        blend: tuple[Tensor, Tensor] | None,
    ) -> None:
        self.slots, self.sequences, self.length = slots, sequences, length
        self.num_slots, self.is_by_token = num_slots, is_by_token
        self._blend = blend  # the slots and weights of all runs, [runs, M], if any may have a blend
        self._routing: Tensor | None = None
        self._gathered: tuple[Gathered, Rows] | None = None

    def among(self, gathered: Gathered) -> "Rows":
        """With places in the gathered tensors for slots."""
        if self._gathered is None or self._gathered[0] is not gathered:
            places = gathered.places(self.slots)
            blend = self._blend and (gathered.places(self._blend[0]), self._blend[1])
            self._gathered = (
                gathered,
                Rows(places, self.sequences, self.length, gathered.count, self.is_by_token, blend),
            )
        return self._gathered[1]

    def _runs(self) -> tuple[int, int]:
        count = self.slots.shape[0]
        return count, self.sequences * self.length // count if self.is_by_token else self.length

    def row_slots(self) -> Tensor:
        return self.slots[:, None].expand(self._runs()).flatten()

    def lora_slots(self) -> tuple[Tensor, Tensor | None]:
        """Each row's slots and weights, as `route` takes them."""
        if self._blend is None:
            return self.row_slots(), None
        slots, weights = (part[:, None].expand(*self._runs(), -1).flatten(0, 1) for part in self._blend)
        return slots, weights

    def routing(self) -> Tensor:
        """For LoRA."""
        if self._routing is None:
            slots, weights = self.lora_slots()
            self._routing = route(slots, self.num_slots, weights)
        return self._routing

    def routing_without_blends(self) -> Tensor:
        return self.routing() if self._blend is None else route(self.row_slots(), self.num_slots)

    def weighted_sum(self, buffer: SlotBuffer) -> Tensor:
        """Each run's vector of a buffer, as [runs, N]. A blend sums its adapters', each at its strength."""
        if self._blend is None:
            return buffer.of(self.slots)
        slots, weights = self._blend
        return (buffer.of(slots) * weights[:, :, None]).sum(1)

    def by_slot(self, tensor: Tensor) -> Tensor:
        """[runs, rows of each, features], from any shape with these rows."""
        return tensor.reshape(*self._runs(), tensor.shape[-1])


class RowMap:
    """Maps rows to slots during one forward pass, whose layers share the routings."""

    def __init__(self, table: SlotTable, batch: PassInputs, num_slots: int) -> None:
        self.table, self.batch, self._num_slots = table, batch, num_slots
        self.is_traced = torch_internals.is_tracing()  # it was made in the graph that reads it
        self._known: list[tuple[Sequence[int], torch.device, Rows]] = []
        # By the whole shape of an input and its device, and the copies of the slots that it is for, if any.
        self.routings: dict[tuple[torch.Size, torch.device, Gathered | None], Tensor] = {}
        # For the packed layers that no adapter uses, by their input's rows and its device.
        self.idle_routings: dict[tuple[torch.Size, torch.device], Tensor] = {}
        self._graph_known: list[tuple[Sequence[int], torch.device, Rows]] = []

    def prepare_graph(self) -> None:
        """A checkpointed part of a graph may keep nothing, so the tokens' routing is built before any.

        Other routings are built for each layer, and the compiler merges those that are equal.
        """
        device = self.table.tensor.device
        for shape in self.batch.inputs:
            if shape.tokens is not None and (rows := self._make((shape[0], shape.tokens), device)):
                rows.routing()
                self._graph_known.append(((shape[0], shape.tokens), device, rows))

    def sequences_with(self, tokens: int) -> int:
        """The batch size, for ids of shape [1, tokens] that all sequences share; 1 if it is not known."""
        for known in self.batch.inputs:
            if known.tokens is not None and known.tokens == tokens:
                return known.sequences
        return 1

    def rows(self, shape: Sequence[int], device: torch.device) -> Rows | None:
        """For an input with these dimensions before its features. None if its rows cannot be told apart."""
        is_trained_graph = is_tracing_gradients()
        if len(shape) == 1 and self.batch.media is None:
            shape = self._unflattened(shape[0]) or shape
        # A list, since hashing a symbolic size would pin it.
        for known, place, rows in self._graph_known if is_trained_graph else self._known:
            if known == shape and place == device:
                return rows
        made = self._make(shape, device)
        if made is not None and not is_trained_graph:
            self._known.append((shape, device, made))
        return made

    def head_rows(self, shape: Sequence[int], device: torch.device) -> Rows | None:
        """For the head. `logits_to_keep` may pick as many tokens as there are, and yet not each in turn."""
        prompts = self.batch.prompts
        if prompts is None or not isinstance(prompts.kept, Tensor):
            return self.rows(shape, device)
        return self._make(shape, device, is_head=True)

    def uniform_rows(self, shape: Sequence[int], device: torch.device) -> Rows | None:
        """With one adapter for all, any split will do."""
        if self.table.sizes(torch_internals.is_tracing())[2] != 1 and not self.table.choice.is_uniform:
            return None
        return self._rows(sequence_slots(self._entries(), 1), 1, math.prod(shape), False, device)

    def bare_rows(self, shape: Sequence[int], device: torch.device) -> Rows:
        slots = torch.full((1,), NO_ADAPTER, dtype=torch.int32, device=device)
        return Rows(slots, 1, math.prod(shape), self._num_slots, False, None)

    def _rows(
        self, entries: Tensor, sequences: int, length: int, is_by_token: bool, device: torch.device
    ) -> Rows:
        blend = None
        if width := self.table.width():
            table = blends_in(self._entries())
            slots, weights = blends.members(entries.to(table.device), table, width)
            entries, blend = entries.clamp(min=NO_ADAPTER), (slots.to(device), weights.to(device))
        return Rows(entries.to(device), sequences, length, self._num_slots, is_by_token, blend)

    def refusal(self, shape: Sequence[int], path: str) -> ValueError:
        """Why `rows` gave None."""
        entries, inputs, prompts = self.table.choice.entries, self.batch.inputs, self.batch.prompts
        count = int(self.table.sizes(torch_internals.is_tracing())[0])
        if self.batch.media is not None:
            if prompts is None or prompts.ids is None:
                cause = "the call has no input_ids to show their placeholder tokens"
            elif self.batch.media.token_id is None:
                cause = "the model's config names no placeholder token"
            else:
                cause = (
                    f"it got {int(shape[0]) if shape else 1} images, tiles or sounds for {prompts.sequences} "
                    "prompts, and the placeholder tokens do not show how many each prompt has"
                )
            return ValueError(
                f"{path} cannot tell which prompt each image or sound belongs to, since {cause}. {_ADVICE}"
            )
        if self.table.choice.has_index:
            return ValueError(
                f"index is {list(entries.shape)}, but the rows of {path}, {[int(size) for size in shape]}, "
                "are not those tokens. It needs a model with one sequence of tokens, and layers on those"
            )
        split = shape if len(shape) != 1 else self._unflattened(shape[0])
        if not split:
            return ValueError(
                f"{path} got rows without a dimension of sequences first, so it cannot tell their adapters. "
                + _ADVICE
            )
        advice = "Give one entry for each sequence"
        if (inputs and inputs[0].sequences == count) or (prompts and self._is_packed(prompts)):
            advice = f"Its input is not split by sequence. {_ADVICE}"
        return ValueError(f"the pool got {count} names, but {path} got a batch of {int(split[0])}. {advice}")

    def _unflattened(self, rows: int) -> tuple[int, int] | None:
        """Any other number of flattened rows may have been gathered from anywhere in the batch."""
        for known in self.batch.inputs[::-1]:
            if known.tokens is not None and rows == known.sequences * known.tokens:
                return known.sequences, known.tokens
            if rows == known.sequences:
                return known.sequences, 1
        return None

    def _entries(self) -> Tensor:
        tensor = self.table.tensor
        return watched_copy(tensor) if is_tracing_gradients() else tensor

    def _fits(self, sequences: int, are_tokens: bool = True) -> bool:
        count, repeated, is_single = self.table.sizes(torch_internals.is_tracing())
        # `|` makes one guard, true for every fitting count. `or` would compile each side apart.
        return (is_single == 1) | (count == sequences) | ((repeated if are_tokens else count) == sequences)

    def _is_packed(self, prompts: Prompts) -> bool:
        return (
            prompts.positions is not None
            and self.table.sizes(torch_internals.is_tracing())[0] > prompts.sequences
        )

    def _make(self, shape: Sequence[int], device: torch.device, is_head: bool = False) -> Rows | None:
        batch, has_index = self.batch, self.table.choice.has_index
        if not shape or (len(shape) == 1 and batch.media is None):
            return self.uniform_rows(shape, device)
        slots, is_by_token = None, False
        if batch.media is not None:
            if (rows := self.uniform_rows(shape, device)) is not None:
                return rows
            slots = self._media_slots(batch.media, shape)
        else:
            slots = self._token_slots(shape, is_head)
            is_by_token = slots is not None
            are_tokens = any(
                known.tokens is not None and known.sequences == shape[0] for known in batch.inputs
            )
            if slots is None and not has_index and self._fits(shape[0], are_tokens):
                slots = sequence_slots(self._entries(), shape[0])
            elif slots is None and not has_index and batch.inputs and self._fits(batch.inputs[0].sequences):
                return self.uniform_rows(shape, device)
        if slots is None:
            return None
        return self._rows(slots.flatten(), shape[0], math.prod(shape[1:]), is_by_token, device)

    def _token_slots(self, shape: Sequence[int], is_head: bool) -> Tensor | None:
        """None unless the adapter may change along a row, and this input has the tokens second."""
        prompts, choice = self.batch.prompts, self.table.choice
        if prompts is None and choice.has_index and not self.batch.is_in_model:
            prompts = Prompts(choice.entries.shape[0], choice.entries.shape[1], None, None, 0)
        if prompts is None or shape[0] != prompts.sequences:
            return None
        # A graph serves packed rows and plain ones alike.
        if not (
            choice.has_index
            or (prompts.positions is not None if torch_internals.is_tracing() else self._is_packed(prompts))
        ):
            return None
        # With as many heads as tokens, either may come first.
        if len(shape) > 2 and shape[1] == shape[2] != 1:
            return None
        columns: slice | Tensor = slice(None)
        kept = prompts.kept
        if shape[1] != prompts.tokens or (is_head and isinstance(kept, Tensor) and shape[1] == kept.shape[0]):
            if len(shape) > 2 or shape[1] != (kept.shape[0] if isinstance(kept, Tensor) else kept):
                return None
            columns = kept if isinstance(kept, Tensor) else slice(-kept, None)
        slots = self._prompt_slots(prompts)
        return None if slots is None else slots[:, columns]

    def _prompt_slots(self, prompts: Prompts) -> Tensor | None:
        """[sequences, tokens]"""
        choice, size = self.table.choice, (prompts.sequences, prompts.tokens)
        if choice.has_index:
            return token_slots(self._entries(), *size) if choice.entries.shape == size else None
        count, repeated, _ = self.table.sizes(torch_internals.is_tracing())
        packed = prompts.packed_sequences()
        if packed is None:
            return token_slots(self._entries(), *size) if self._fits(size[0]) else None
        if not (self._fits(size[0]) | ((count > size[0]) & (repeated == count))):
            return None
        entries = self._entries()
        if torch_internals.is_tracing():
            torch_internals.assert_on_device(
                (entries[0] <= size[0]) | (entries[0] == packed[-1, -1].to(entries.device) + 1),
                "the number of names is not that of the packed sequences",
            )
        return token_slots(entries, *size, packed)

    def _media_slots(self, media: Media, shape: Sequence[int]) -> Tensor | None:
        """An item has the slot of the tokens that its features will replace."""
        prompts, items = self.batch.prompts, shape[0]
        if prompts is None or prompts.ids is None or media.token_id is None:
            return None
        if (slots := self._prompt_slots(prompts)) is None:
            return None
        is_place = prompts.ids.to(slots.device) == media.token_id
        is_split = is_place[:, 1:] & is_place[:, :-1] & (slots[:, 1:] != slots[:, :-1])
        passed = is_place.flatten().cumsum(0)
        places = passed[-1].clamp(min=1)
        firsts = None  # of each item, among the placeholders
        if media.item_tokens is not None and (len(shape) == 1 or items == len(media.item_tokens)):
            counts = media.item_tokens.to(slots.device)
            counts = counts.new_ones(items) if len(shape) == 1 else counts
            if _holds(lambda: (counts.sum() == places) & ~is_split.any(), in_graph=True):
                firsts = counts.cumsum(0) - counts
        elif (media.even_sizes is None or items in media.even_sizes) and _holds(
            lambda: is_place.any() & ~is_split.any() & ((places % items == 0) | (items % places == 0)),
            in_graph=True,
        ):
            firsts = torch.arange(items, device=slots.device) * places // items
        if firsts is not None:
            return slots.flatten()[torch.searchsorted(passed, firsts, right=True).clamp(max=len(passed) - 1)]
        if media.items and sum(media.items) == items and not is_split.any():
            by_run = slots[is_place & ~F.pad(is_place, (1, -1))]
            if len(by_run) == len(media.items):
                return by_run.repeat_interleave(by_run.new_tensor(media.items), output_size=items)
        # As many items as prompts, and one at least in each, are one in each.
        is_one_each = len(shape) > 1 and items == prompts.sequences
        if is_one_each and _holds(lambda: is_place.any(1).all() & (slots == slots[:, :1]).all()):
            return slots[:, 0]
        return None


def _holds(condition: Callable[[], Tensor], in_graph: bool = False) -> bool:
    """A graph cannot branch on it, so there it is asserted, or taken to be false."""
    if not torch_internals.is_tracing():
        return bool(condition())
    if in_graph:
        torch_internals.assert_on_device(
            condition(), "the tokens of an image have different adapters, or it has none"
        )
    return in_graph


def is_tracing_gradients() -> bool:
    return torch.is_grad_enabled() and torch_internals.is_tracing()
