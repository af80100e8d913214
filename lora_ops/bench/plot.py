"""Draws results: a picture for each sweep and mode, with a panel for each suite. Needs matplotlib."""

import io
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lora_ops._files import replace_file
from lora_ops.bench.results import OVERHEAD, UNITS, Json, describe, figures, plot_name

_INK, _FAINT = "#222222", "#666666"
_OURS = {"color": "#0057b8", "marker": "o", "linewidth": 2.6, "zorder": 5}
# In the legend's order. The colours stay apart for colour-blind readers, and the markers differ too.
_STYLES: dict[str, dict[str, Any]] = {
    "linear": {**_OURS, "label": "lora-ops, linear"},
    "lora-ops": {**_OURS, "label": "lora-ops"},
    "add_lora_": {"label": "lora-ops, add_lora_", "color": "#56b4e9", "marker": "o", "zorder": 4},
    "with_lora": {"label": "lora-ops, with_lora", "color": "#009e73", "marker": "D", "zorder": 4},
    "blocks": {**_OURS, "label": "lora-ops, block scales", "linestyle": "--", "linewidth": 1.6},
    "vllm blocks": {"label": "vLLM's block GEMM, add_lora_", "color": "#c2447a", "linestyle": "--"},
    "sglang": {"label": "SGLang", "color": "#e69f00", "marker": "s", "zorder": 3},
    "vllm": {"label": "vLLM", "color": "#c2447a", "marker": "^", "zorder": 3},
    "torch.mm": {"label": "torch.mm, one adapter", "color": "#777777", "linestyle": "--", "linewidth": 1.2},
    "base": {"label": "base experts", "color": _INK, "linestyle": "-.", "linewidth": 1.0},
    "floor": {"label": "byte floor", "color": "#999999", "linestyle": ":", "linewidth": 1.6},
}
_BUSY = ("busy", "busy-skewed")
_AXES = {
    "rows": "rows (tokens)",
    "steps": "rows (tokens)",
    "adapters": "adapters in the batch",
    "mix": "",
    **dict.fromkeys(_BUSY, "rows, adapters and rank"),
}
_OVER_ROWS = ("rows", "steps")
_MODES = {"graph": "CUDA graphs", "eager": "eager"}
_LINEAR_OVERHEAD = 0.1  # the axis is linear below this, since an overhead can be zero or less


def _series(records: Sequence[Json], metric: str) -> dict[str, list[float]]:
    shown = [figures(record, metric) for record in records]
    names = dict.fromkeys([*_STYLES, *(name for row in shown for name in row)])
    series = {name: [row.get(name, math.nan) for row in shown] for name in names}
    return {name: values for name, values in series.items() if not all(map(math.isnan, values))}


def _failures(records: Sequence[Json]) -> str:
    """Says which implementations failed, and how often, so that their missing points are explained."""
    counts = Counter(
        f"{_STYLES.get(name, {}).get('label', name)} {outcome['status']}"
        for record in records
        for name, outcome in record["implementations"].items()
        if outcome["status"] != "ok"
    )
    return "; ".join(f"{text} in {count} of {len(records)} cases" for text, count in counts.items())


def _conditions(records: Sequence[Json], sweep: str) -> str:
    """Describes what a panel's cases have in common."""
    if sweep in _BUSY:
        return ""
    cases = [record["case"] for record in records]
    most = max(case["adapters"] for case in cases)
    varies = any(case["adapters"] != most for case in cases)
    parts = {
        "rows": f"{cases[0]['rows']:,} rows",
        "adapters": f"{'up to ' if varies else ''}{most} adapter{'s' if most > 1 else ''}",
        "rank": f"rank {cases[0]['rank']}",
    }
    parts.pop("rows" if sweep in _OVER_ROWS else sweep, None)
    return ", ".join(parts.values())


def _set_x(axes: Axes, sweep: str, places: Sequence[int | str]) -> Sequence[float]:
    numbers = [place for place in places if isinstance(place, int)]
    axes.set_xlabel(_AXES.get(sweep, sweep), color=_INK)
    if len(numbers) < len(places):
        axes.set_xticks(range(len(places)), [str(place).replace(" ", "\n") for place in places])
        return range(len(places))
    if sweep != "steps":
        axes.set_xscale("log", base=2)
    ticks: list[int] = []
    for n in sorted(numbers[:: -math.ceil(len(numbers) / 14)]):
        if sweep == "steps" or not ticks or n >= 1.4 * ticks[-1]:  # closer labels would overlap
            ticks.append(n)
    axes.set_xticks(ticks, [f"{n // 1024}k" if n % 1024 == 0 else str(n) for n in ticks])
    return numbers


def _set_y(axes: Axes, metric: str, values: Sequence[float]) -> None:
    axes.set_ylabel(f"{UNITS[metric]} (lower is better)", color=_INK)
    low, high = min(values), max(values)
    if metric == OVERHEAD:
        steps = [step * 10.0**power for power in range(-1, 4) for step in (1, 2, 5)]
        axes.set_yscale("symlog", linthresh=_LINEAR_OVERHEAD, linscale=0.6)
        axes.set_yticks(sorted({sign * tick for tick in (0, 0.05, *steps) for sign in (1, -1)}))
        axes.set_ylim(min(0, 1.2 * low), 1.25 * max(high, _LINEAR_OVERHEAD))
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    else:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if high > 100 * low else (1, 2, 5)))
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))


def _panel(axes: Axes, records: Sequence[Json], suite: dict[str, str]) -> None:
    sweep, places = records[0]["sweep"], [record["place"] for record in records]
    if sweep in _BUSY:
        places = ["{rows} {adapters} {rank}".format(**record["case"]) for record in records]
    xs, series = _set_x(axes, sweep, places), _series(records, suite["metric"])
    for name, values in series.items():
        style = {"label": name, "linewidth": 1.7, "markersize": 4.5, **_STYLES.get(name, {})}
        if isinstance(xs, range) or len(places) == 1:
            # A line would suggest something between the points.
            marker = style.get("marker", {"floor": "_", "base": "+"}.get(name, "x"))
            style |= {"linestyle": "none", "marker": marker, "markersize": 7}
        axes.plot(xs, values, **style)
    _set_y(
        axes, suite["metric"], [value for line in series.values() for value in line if not math.isnan(value)]
    )
    axes.set_title(suite["title"], loc="left", fontweight="bold", color=_INK, pad=20)
    subtitle = "; ".join(filter(None, [_conditions(records, sweep), _failures(records)]))
    axes.annotate(subtitle, (0, 1), (0, 6), "axes fraction", "offset points", color=_FAINT, fontsize=9)
    axes.minorticks_off()
    axes.grid(color="#e8e8e8")
    axes.tick_params(length=0, labelsize=9, labelcolor=_INK)
    for side, spine in axes.spines.items():
        spine.set(visible=side == "bottom", color="#bbbbbb")
    below = -0.21 if sweep in _BUSY else -0.14  # their ticks have three lines
    axes.legend(
        loc="upper center", bbox_to_anchor=(0.5, below), ncols=3, frameon=False, fontsize=9, handlelength=2.4
    )


def _picture(results: Json, records: Sequence[Json]) -> bytes:
    panels: dict[tuple[int, str], list[Json]] = {}
    for record in records:
        rows = 0 if record["sweep"] in (*_OVER_ROWS, *_BUSY) else record["case"]["rows"]
        panels.setdefault((rows, record["suite"]), []).append(record)
    lines, suites = sorted({rows for rows, _ in panels}), list(dict.fromkeys(suite for _, suite in panels))
    figure = Figure(figsize=(6 * len(suites), 5 * len(lines) + 0.2), layout="constrained")
    grid = figure.add_gridspec(len(lines), len(suites), wspace=0.05, hspace=0.06)
    for (rows, suite), panel in panels.items():
        _panel(
            figure.add_subplot(grid[lines.index(rows), suites.index(suite)]), panel, results["suites"][suite]
        )
    mode = records[0]["mode"]
    figure.supxlabel(f"{describe(results['machine'])}; {_MODES.get(mode, mode)}", color=_FAINT, fontsize=9)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=150, facecolor="white", bbox_inches="tight", pad_inches=0.2)
    return picture.getvalue()


def draw(results: Json, folder: Path) -> list[Path]:
    pictures: dict[Path, list[Json]] = {}
    for record in results["records"]:
        pictures.setdefault(folder / plot_name(record["sweep"], record["mode"]), []).append(record)
    for path, records in pictures.items():
        replace_file(path, _picture(results, records))
    return list(pictures)
