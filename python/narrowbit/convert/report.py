"""What `optimize` did."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

_MEGABYTE = 1e6
_NAMES_SHOWN = 2
_COLUMN_WIDTH = 44


@dataclass(frozen=True)
class Entry:
    """One module."""

    name: str
    kind: str
    """One of linear, experts, attention and other."""
    converted: bool
    detail: str
    """The formats or recipe, or why the module was left."""
    weights: int
    error: float | None = None
    """A layer's relative L2 error on the example inputs."""


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a short table. `entries` has every module."""

    entries: tuple[Entry, ...]
    bytes_before: int
    bytes_after: int
    total_weights: int
    """The number of parameters before the change."""
    output_error: float | None = None
    """The relative L2 error of the model's output on the example inputs."""
    dry_run: bool = False
    uncaptured: dict[str, str] = field(default_factory=dict, compare=False)
    """Each block whose last call ran uncaptured, and why. It follows the model as it runs."""

    @property
    def converted(self) -> tuple[Entry, ...]:
        """The modules that now run on narrowbit."""
        return tuple(entry for entry in self.entries if entry.converted)

    @property
    def left(self) -> tuple[Entry, ...]:
        """The modules that stay as they were."""
        return tuple(entry for entry in self.entries if not entry.converted)

    @property
    def converted_share(self) -> float:
        """The share of the model's parameters that were quantized."""
        return sum(entry.weights for entry in self.converted) / max(self.total_weights, 1)

    def __repr__(self) -> str:
        from tabulate import tabulate

        groups = defaultdict(list)
        for entry in (*self.converted, *self.left):
            groups["converted" if entry.converted else "left", entry.kind, entry.detail].append(entry)
        headers = ["", "Kind", "Count", "Modules", "How, or why not", "Worst error"]
        columns = len(headers) if self.output_error is not None else -1
        rows = [
            [
                outcome,
                kind,
                len(entries),
                _names([entry.name for entry in entries]),
                detail,
                _worst_error(entries),
            ][:columns]
            for (outcome, kind, detail), entries in groups.items()
        ]
        lines = [
            tabulate(rows, headers[:columns], maxcolwidths=_COLUMN_WIDTH, break_long_words=False)
            if rows
            else "No linear layers or attention were found.",
            f"{self.converted_share:.0%} of the weights converted; memory"
            f" {self.bytes_before / _MEGABYTE:,.1f} MB before, {self.bytes_after / _MEGABYTE:,.1f} MB after.",
        ]
        if self.output_error is not None:
            lines.append(f"Relative L2 error of the output on the examples: {self.output_error:.2%}.")
        blocks = defaultdict(list)
        for name, reason in tuple(self.uncaptured.items()):
            blocks[reason].append(name)
        lines += [f"{_names(names)} ran uncaptured: {reason}." for reason, names in blocks.items()]
        if self.dry_run:
            lines.append("Dry run: the model is unchanged.")
        return "\n".join(lines)


def _names(names: list[str]) -> str:
    if len(names) <= _NAMES_SHOWN:
        return ", ".join(names)
    patterns = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names))
    more = f" and {len(patterns) - _NAMES_SHOWN} more" if len(patterns) > _NAMES_SHOWN else ""
    return ", ".join(patterns[:_NAMES_SHOWN]) + more


def _worst_error(entries: list[Entry]) -> str:
    errors = [entry.error for entry in entries if entry.error is not None]
    return f"{max(errors):.2%}" if errors else ""
