"""The check at start-up: a layer runs on its real weight with random adapters, against a reference.

Names and shapes cannot show that a weight has been permuted, that a method has been patched, or that a
kernel is wrong on this GPU. Different results do. The expected result is the engine's own with no adapter,
plus the adapters' term in float64, from the very tensors that the engine's loader was given. The engine's
LoRA kernels would be a poor reference: vLLM's are wrong on padded experts.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# Few rows and many go to different kernels.
_ROWS_WITH_ADAPTERS = (24, 1024)
# With no adapter the engine's GEMM runs, and its FP8 quantiser is compiled for one row and for several.
_ROWS_WITHOUT = (1, 24)


class Unsupported(Exception):
    """A way cannot serve a layer. The message is the reason, as the log line gives it."""


class Disagreement(Exception):
    """A way has served a layer with the wrong result."""


class Candidate(ABC):
    """One way to serve one of an engine's layers. The constructor may raise `Unsupported`.

    A sample is a tuple of the layer's inputs. A choice is int64 [T]: for each row an index into
    `self.slots`, or -1 for no adapter.
    """

    way: str  # "linear", "moe" or "add-on"
    # In the worst row, as a share of a typical row. A row that lost its adapter is off by over half.
    tolerance = 0.05
    adapters: Any = None  # what `load_adapters` leaves for `term`. It is dropped when the check ends.

    def __init__(self, num_slots: int, max_rows: int, device: torch.device) -> None:
        self.max_rows, self.device = max_rows, device
        self.slots = sorted({0, num_slots // 2, num_slots - 1})
        self.generator = torch.Generator(device).manual_seed(0)

    @abstractmethod
    def install(self) -> None:
        """Makes the layer run this way."""

    @abstractmethod
    def uninstall(self) -> None:
        """Gives the layer back to the engine."""

    @abstractmethod
    def sample(self, rows: int) -> tuple[Tensor, ...]:
        """Returns random inputs."""

    @abstractmethod
    def run_engine(self, sample: tuple[Tensor, ...]) -> Tensor:
        """Returns the engine's own result with no adapter. It is called before `install`."""

    @abstractmethod
    def load_adapters(self, sample: tuple[Tensor, ...], base_output: Tensor) -> None:
        """Fills `self.slots` through the engine's loader, with terms no smaller than `base_output`."""

    @abstractmethod
    def unload_adapters(self) -> None:
        """Empties `self.slots`."""

    @abstractmethod
    def run(self, sample: tuple[Tensor, ...], slots: list[int]) -> Tensor:
        """Gives each row its slot as the engine would in a step, and returns the layer's result."""

    @abstractmethod
    def term(self, sample: tuple[Tensor, ...], choice: Tensor) -> Tensor:
        """Returns what the loaded adapters should add to the result, by the reference."""

    def check_other_calls(self, choice: Tensor) -> None:  # noqa: B027
        """Checks any further entry points of the layer. `run` has just assigned the slots of `choice`."""

    def commit(self) -> None:  # noqa: B027
        """Frees what only the engine's way needed. The check has passed, and `uninstall` will not follow."""

    def require_close(self, actual: Tensor, expected: Tensor) -> None:
        """Raises `Disagreement` unless every row is within the tolerance. NaN is not."""
        if actual.shape != expected.shape:
            raise Disagreement
        actual, expected = actual.float().flatten(1), expected.float().flatten(1)
        if not (actual - expected).square().mean(1).max() <= self.tolerance**2 * expected.square().mean():
            raise Disagreement


def install_checked(candidate: Candidate, warms_up: bool) -> None:
    """Installs a candidate whose slots are empty, and leaves them empty. If it raises, none is installed."""
    sizes = [(rows, True) for rows in _ROWS_WITH_ADAPTERS] + [(rows, False) for rows in _ROWS_WITHOUT]
    batches = []
    for rows, has_adapters in dict.fromkeys((min(rows, candidate.max_rows), has) for rows, has in sizes):
        sample = candidate.sample(rows)
        cycle = len(candidate.slots) + 1 if has_adapters else 1
        choice = (torch.arange(rows, device=candidate.device) + 1) % cycle - 1
        batches.append((sample, choice, candidate.run_engine(sample)))
    try:
        candidate.install()
        try:
            candidate.load_adapters(batches[0][0], batches[0][2])
            for batch in batches:
                _check_batch(candidate, *batch)
            if warms_up:
                _warm_up(candidate)
        finally:
            candidate.adapters = None  # they are as large as their slots, and the candidate lives on
            candidate.unload_adapters()
    except BaseException:
        candidate.uninstall()
        raise
    candidate.commit()


def _check_batch(
    candidate: Candidate, sample: tuple[Tensor, ...], choice: Tensor, base_output: Tensor
) -> None:
    slots = [*candidate.slots, -1]
    actual = candidate.run(sample, [slots[index] for index in choice.tolist()])
    if actual.dtype != base_output.dtype:
        raise Disagreement
    candidate.require_close(actual, base_output + candidate.term(sample, choice))
    candidate.check_other_calls(choice)


def _warm_up(candidate: Candidate) -> None:
    """Runs every power of two, so that no request waits for Triton. Engines warm up only a few sizes."""
    for power in range(candidate.max_rows.bit_length()):
        candidate.run(candidate.sample(1 << power), [candidate.slots[0]] * (1 << power))


def require_known_parameters(kind: type, method: str, known: Container[str]) -> None:
    """Raises `Unsupported` if a method of an engine's class has any other parameter.

    The check at start-up cannot see what such a parameter does, since it leaves it at its default.
    """
    for name, parameter in inspect.signature(getattr(kind, method)).parameters.items():
        if name not in known and parameter.kind is not parameter.VAR_KEYWORD:
            raise Unsupported(f"{kind.__name__}.{method} has a new parameter, {name}")


@contextmanager
def without_peers(group: Any) -> Iterator[None]:
    """Replaces the collectives of an engine's process group, so that a worker that fails blocks no other.

    In a sum the other workers contribute zeros. In a gather they contribute copies of this worker's tensor.
    """

    def all_gather(tensor: Tensor, dim: int = -1, **_: Any) -> Tensor:
        return torch.cat([tensor] * group.world_size, dim)

    stand_ins = {
        "all_reduce": lambda tensor, **_: tensor,
        "all_gather": all_gather,
        "gather": lambda tensor, dst=0, dim=-1: all_gather(tensor, dim),
    }
    replaced = {name: vars(group)[name] for name in stand_ins if name in vars(group)}
    vars(group).update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            delattr(group, name)
        vars(group).update(replaced)


@contextmanager
def refusal_as_reason() -> Iterator[None]:
    """Turns an op's refusal into `Unsupported`. It goes around a call on no rows, which only checks."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise Unsupported(str(error)) from error
