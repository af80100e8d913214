"""What each request of a manager has asked for, and when it gets its slots."""

import hashlib
import itertools
import struct
import uuid
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from lora_ops.pool.choice.request import Request
from lora_ops.pool.choice.scheduler import Call
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.store.adapter import PackedAdapter
from lora_ops.pool.store.paging import NoSlotError

# A ticket travels among a request's options for the logits processors, since transformers copies those to
# the requests that it makes from it: for further sequences, and when the cache is full.
TICKET = "lora_ops_ticket"


@dataclass(eq=False)
class Turn:
    """A stay in the slots, which the requests with one adapter or blend share."""

    call: Call
    salt: tuple[int, ...]  # equal for turns that compute the same


@dataclass(eq=False)
class Ticket:
    """A request's adapters as they were when it was added, whatever has been loaded since."""

    request: Request  # with one entry
    adapters: list[PackedAdapter]
    kind: Hashable  # equal for tickets that can share a turn
    turn: Turn | None = None

    def __deepcopy__(self, _: object) -> "Ticket":
        return self


def tickets_for(selection: Selection, request: Request, count: int) -> list[Ticket]:
    """One for each of `count` prompts. Raises `ValueError` for what could never be served."""
    request.check_inputs(count, "continuous batching")
    tickets, num_slots = [], selection.memory.num_slots
    for position in range(count):
        single = request.take([position])
        adapters = selection.scheduler.adapters_of(single)
        if len(adapters) > num_slots:
            raise NoSlotError(f"a request blends {len(adapters)} adapters, but num_slots is {num_slots}")
        kind = single.names, *((packed.source, packed.version()) for packed in adapters)
        tickets.append(Ticket(single, adapters, kind))
    return tickets


def ticket_of(state: Any) -> Ticket:
    """The ticket of one of transformers' `RequestState`s."""
    return state.logit_processor_kwargs[TICKET]


class Turns:
    """The adapters that one manager's requests hold in the slots. Only the manager's thread calls it."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._turns: dict[Hashable, Turn] = {}
        self._identities: WeakKeyDictionary[PackedAdapter, str] = WeakKeyDictionary()

    def admit(self, waiting: Iterable[Any]) -> list[tuple[Any, Exception]]:
        """Gives turns to the waiting requests, oldest first. Returns those that must fail, with the reasons.

        Once a request has found no slot, later ones may not prolong the turns that it waits for. Those
        that are waiting when a turn begins all join it, so that the batches stay large.
        """
        failed: list[tuple[Any, Exception]] = []
        begun, refused, is_held_up = set(), set(), False
        for state in waiting:
            ticket = ticket_of(state)
            if ticket.turn is not None or ticket.kind in refused:
                continue
            if is_held_up and ticket.adapters and ticket.kind not in begun:
                continue
            try:
                if ticket.kind not in self._turns:
                    self._turns[ticket.kind] = self._begin(ticket)
                    begun.add(ticket.kind)
                ticket.turn = self._turns[ticket.kind]
            except NoSlotError:
                refused.add(ticket.kind)
                # If only `use` blocks hold the slots, they may be waiting for the later requests.
                is_held_up = any(turn.call.choice.pages for turn in self._turns.values())
            except ValueError as error:
                failed.append((state, error))
        return failed

    def release(self, scheduler: Any = None) -> None:
        """Ends the turns that none of this transformers `Scheduler`'s requests has, or all of them."""
        states = () if scheduler is None else (scheduler.active_requests, scheduler.waiting_requests)
        held = {ticket_of(state).turn for state in itertools.chain(*map(dict.values, states))}
        for kind in [kind for kind, turn in self._turns.items() if turn not in held]:
            self._selection.scheduler.end(self._turns.pop(kind).call)

    def _begin(self, ticket: Ticket) -> Turn:
        if self._selection.is_detached and ticket.adapters:
            raise ValueError("the pool was detached while this request waited")
        return Turn(self._selection.pin(ticket.request, ticket.adapters), self._salt(ticket))

    def _salt(self, ticket: Ticket) -> tuple[int, ...]:
        """An adapter that is being trained may have been written unseen, so no two of its turns are equal."""
        identities = [
            uuid.uuid4().hex if packed.parameters else self._identities.setdefault(packed, uuid.uuid4().hex)
            for packed in ticket.adapters
        ]
        # `merge` changes the base as it detaches.
        computed = ticket.request.names, identities, self._selection.is_detached
        return struct.unpack("4i", hashlib.blake2b(repr(computed).encode(), digest_size=16).digest())
