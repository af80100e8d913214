"""Prints results as they come."""

from lora_ops.bench.results import Record, figures

_UNITS = {"tax": "time added to the base layers", "us": "microseconds a block"}


class Table:
    """One sweep of one suite."""

    def __init__(self, title: str, metric: str) -> None:
        self._metric = metric
        self._has_header = False
        self._notes: set[str] = set()
        print(f"\n{title}: {_UNITS[metric]}", flush=True)

    def add(self, name: str, record: Record) -> None:
        shown = figures(record, self._metric)
        cells = {"base us": self._cell(record, "base", "{:.1f}", record["entrants"]["base"].get("us"))}
        for column, figure in shown.items():
            if column != "base":
                cells[column] = self._cell(
                    record, column, "{:.1%}" if self._metric == "tax" else "{:.1f}", figure
                )
        if not self._has_header:
            self._has_header = True
            self._line("case", "mode", list(cells))
        self._line(name, record["mode"], list(cells.values()))
        for entrant, outcome in record["entrants"].items():
            if "note" in outcome and (note := f"  {entrant}: {outcome['note']}") not in self._notes:
                self._notes.add(note)
                print(note, flush=True)

    @staticmethod
    def _cell(record: Record, column: str, form: str, figure: float | None) -> str:
        status = record["entrants"][column]["status"] if column in record["entrants"] else "ok"
        return form.format(figure) if status == "ok" else status

    @staticmethod
    def _line(name: str, mode: str, cells: list[str]) -> None:
        print(f"{name:45}{mode:5}", *(f"{cell:>9}" for cell in cells), flush=True)
