"""Draws the results of `narrowbit bench --json` as a bar chart.

narrowbit bench --suite 'attention-*' --json > attention.json
python benchmarks/chart.py attention.json attention.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Result = dict[str, Any]

METRICS = {
    "tflops": "TFLOP/s",
    "gbps": "GB/s",
    "ratio": "Speed over the reference's",
    "roofline": "Share of the roofline",
}
SIZES = ("m", "n", "k", "queries", "keys", "rows", "columns")
SERIES = {"chosen": ("narrowbit", "#2a6fdb", -0.2), "reference": ("reference", "#a0a4ab", 0.2)}


def title_of(result: Result) -> str:
    """The result's label, if it has one, and its sizes."""
    fields = dict(word.split("=") for word in result["problem"].split()[1:])
    return " ".join([result["label"], " x ".join(fields[size] for size in SIZES if size in fields)]).strip()


def value_of(result: Result, role: str, metric: str) -> float | None:
    """The metric of the fastest timing in a role, or None if there is none."""
    timed = [timing for timing in result["timings"] if timing["role"] == role and timing["seconds"]]
    value: float | None = min(timed, key=lambda timing: timing["seconds"])[metric] if timed else None
    return value


def draw_group(axes: Axes, results: list[Result], metric: str) -> None:
    """One pair of bars per problem."""
    for role, (name, colour, shift) in SERIES.items():
        values = [value_of(result, role, metric) for result in results]
        known = {row + shift: value for row, value in enumerate(values) if value is not None}
        if known:
            bars = axes.barh(list(known), list(known.values()), height=0.4, color=colour, label=name)
            axes.bar_label(bars, fmt="%.4g", padding=2, fontsize="small")
    axes.set_yticks(range(len(results)), [title_of(result) for result in results])
    axes.set(title=results[0]["group"], xlabel=METRICS[metric], ylim=(len(results) - 0.5, -0.5))
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: list[Result], metric: str) -> Figure:
    """One panel per suite, or per number of tokens."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result["group"], []).append(result)
    heights = [0.45 * len(group) + 1 for group in groups.values()]
    figure = Figure(figsize=(9, sum(heights) + 0.8), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for axes, group in zip(panels, groups.values(), strict=True):
        draw_group(axes, group, metric)
    figure.suptitle(results[0]["device"])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def main() -> None:
    """Reads the arguments and writes the chart."""
    parser = argparse.ArgumentParser(description="Draws the results of `narrowbit bench --json`.")
    parser.add_argument("results", type=Path, help="what `narrowbit bench --json` printed")
    parser.add_argument("chart", type=Path, help="the file to write: .svg, .png or .pdf")
    parser.add_argument("--metric", choices=METRICS, help="TFLOP/s by default, or GB/s for quantizers")
    arguments = parser.parse_args()
    try:
        results = json.loads(arguments.results.read_bytes())["results"]
        timings = [timing for result in results for timing in result["timings"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.results} is not the output of `narrowbit bench --json`: {error}")
    if not timings:
        parser.error(f"{arguments.results} holds no timing")
    metric = arguments.metric or ("tflops" if any(timing["tflops"] for timing in timings) else "gbps")
    draw(results, metric).savefig(arguments.chart)


if __name__ == "__main__":
    main()
