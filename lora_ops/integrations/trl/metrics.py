"""TRL's metrics for each adapter, merged over the batches and the processes."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from accelerate.utils import gather_object

TOKENS = "num_tokens"


class SingleProcess:
    """An accelerator whose collectives stay in this process.

    TRL's losses gather their metrics, which cannot work when each process has other adapters and row counts.
    """

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self.num_processes: float = 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, tensor: Any, *_: object, **__: object) -> Any:
        return tensor

    gather_for_metrics = reduce = pad_across_processes = gather


class _Measurement(NamedTuple):
    adapter: str
    key: str
    value: float
    rows: int


class AdapterMetrics:
    """What TRL has measured on the adapters' parts of the batches, since it was last taken."""

    def __init__(self) -> None:
        self._measurements: list[_Measurement] = []  # of this process, not yet gathered
        self._gathered: list[_Measurement] = []

    def add(self, adapter: str, metrics: Mapping[str, Sequence[float]], rows: int) -> None:
        self._measurements += [
            _Measurement(adapter, key, float(value), rows)
            for key, values in metrics.items()
            for value in values
        ]

    def gather(self) -> int | None:
        """Collects all processes' new measurements. It is a collective.

        Returns the tokens that TRL has counted, which are not a mean, or None if its loss counts none.
        """
        new, self._measurements = gather_object(self._measurements), []
        self._gathered += [measurement for measurement in new if measurement.key != TOKENS]
        tokens = [int(measurement.value) for measurement in new if measurement.key == TOKENS]
        return sum(tokens) if tokens else None

    def take(self) -> dict[str, float]:
        """Returns each gathered metric over all adapters, and as `metric/name` for each."""
        grouped: dict[tuple[str, str], list[_Measurement]] = defaultdict(list)
        for measurement in self._gathered:
            grouped[measurement.key, ""].append(measurement)
            grouped[measurement.key, f"/{measurement.adapter}"].append(measurement)
        self._gathered = []
        return {key + suffix: _merged(key, group) for (key, suffix), group in sorted(grouped.items())}


def _merged(key: str, measurements: Sequence[_Measurement]) -> float:
    """Returns the extreme of extremes, or else the mean over rows, without NaN."""
    known = [measurement for measurement in measurements if not math.isnan(measurement.value)]
    values, words = [measurement.value for measurement in known], re.split("[/_]", key)
    if not known:
        return math.nan
    if "min" in words or "max" in words:
        return min(values) if "min" in words else max(values)
    return sum(part.value * part.rows for part in known) / sum(part.rows for part in known)
