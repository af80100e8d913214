"""What the suites with sweeps share: the sweeps' cases, their table and their records."""

import argparse
import gc
import statistics
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from lora_ops.bench import cases, results
from lora_ops.bench.cases import Case, Point
from lora_ops.bench.driver import Benchmark, Implementation, Suite
from lora_ops.bench.results import OVERHEAD, UNITS, Json
from lora_ops.measure import timing


def _print_line(label: str, mode: str, cells: Iterable[str]) -> None:
    print(f"{label:55}{mode:5}", *(f"{cell:>11}" for cell in cells), flush=True)


class SweepSuite(Suite):
    name: str
    title: str
    metric: str  # with OVERHEAD, an implementation's time includes the base's
    skips_large_cases = True

    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        if "machine" not in saved:
            speed = timing.copy_speed(like.device) / 1e3
            machine = results.machine_of(like, "vllm", "sglang") | {"copy_gb_per_s": speed}
            saved.update(complete=False, machine=machine, suites={}, records=[])
            print(f"{results.describe(machine)}; copies at {speed:.0f} GB/s")
            if not like.is_cuda:
                print("No GPU: timing the PyTorch back end on small shapes, without vLLM and SGLang.")
        self.like, self.has_peers = like, like.is_cuda
        self.title += "" if like.is_cuda else ", scaled down"
        saved["suites"][self.name] = {"title": self.title, "metric": self.metric}
        self.cases, self.records = cases.points(options.sweep, options.rows, like.is_cuda), saved["records"]
        self._modes, self._bytes_per_us = options.mode, 1e3 * saved["machine"]["copy_gb_per_s"]
        self._sweep, self._has_header = "", False
        self._notes: set[str] = set()

    @abstractmethod
    def implementations(self, case: Case) -> tuple[Mapping[str, Implementation], int, int]:
        """Returns what is compared, the number of blocks in a step, and the floor's bytes for one block."""

    def measure(self, point: Point) -> Iterator[Json]:
        sweep, place, case = point
        if sweep != self._sweep:
            self.finish()
            self._sweep, self._has_header, self._notes = sweep, False, set()
            print(f"\n{self.title}, sweep of {sweep}: {UNITS[self.metric]}", flush=True)
        implementations, blocks, floor_bytes = self.implementations(case)
        benchmark = Benchmark(implementations, self.like.device)
        # Eager comes first, so that a step that cannot be captured still has its eager time.
        outcomes = {mode: benchmark.outcomes(mode, blocks) for mode in sorted(set(self._modes))}
        for mode, by_name in outcomes.items():
            record: Json = dict(suite=self.name, sweep=sweep, mode=mode, place=place, case=case._asdict())
            record.update(blocks=blocks, floor_us=floor_bytes / self._bytes_per_us, implementations=by_name)
            self._print(case.name if isinstance(place, int) else f"{case.rows} rows, {place}", record)
            yield record

    def _cells(self, figures: Mapping[str, float]) -> dict[str, str]:
        form = ".1%" if self.metric == OVERHEAD else ".1f"
        return {name: f"{figure:{form}}" for name, figure in figures.items()}

    def _print(self, label: str, record: Json) -> None:
        outcomes = record["implementations"]
        cells = {"base": f"{outcomes['base'].get('us', 0):.1f}"} | self._cells(
            results.figures(record, self.metric)
        )
        cells |= {name: outcome["status"] for name, outcome in outcomes.items() if outcome["status"] != "ok"}
        if not self._has_header:
            self._has_header = True
            _print_line("case", "mode", ["base us", *list(cells)[1:]])
        _print_line(label, record["mode"], cells.values())
        for name, outcome in outcomes.items():
            if "note" in outcome and (note := f"  {name}: {outcome['note']}") not in self._notes:
                self._notes.add(note)
                print(note, flush=True)

    def finish(self) -> None:
        """Prints the mean overheads of the sweep that has just ended. A column with a failure has none."""
        records = [r for r in self.records if (r["suite"], r["sweep"]) == (self.name, self._sweep)]
        for mode in sorted(set(self._modes)) if self.metric == OVERHEAD else ():
            rows = [results.figures(record, OVERHEAD) for record in records if record["mode"] == mode]
            if len(rows) > 1:
                means = {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}
                _print_line(
                    "mean", mode, ["", *(cell.replace("nan%", "") for cell in self._cells(means).values())]
                )

    def clean_up(self) -> None:
        if self._notes:
            gc.collect()  # a failure's traceback may hold the case's tensors in a cycle
