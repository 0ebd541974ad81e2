"""What `compare` returns. Pickles hold the names of these two classes and of their fields."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torchextractx._python.warn import listed
from torchextractx._store.summary import table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN = 20


class Row(NamedTuple):
    """One input, output, gradient or weight gradient. The numbers are relative L2 distances."""

    key: str
    module: str | None  # whose own code made it; None is the step
    error: float  # given the same inputs
    limit: float  # which rounding explains
    drift: float  # when both models run freely
    note: str = ""

    @property
    def differs(self) -> bool:
        return not self.error <= self.limit


class Comparison:
    """The `rows` in the order of time, and the reference's `unmatched` keys."""

    def __init__(self, rows: list[Row], unmatched: list[str], eps: float) -> None:
        self.rows, self.unmatched, self.eps = rows, unmatched, eps
        self.differences = [row for row in rows if row.differs]
        self.first = self.differences[0] if self.differences else None

    def table(self) -> str:
        """Every row."""
        return _table(self.rows)

    def __repr__(self) -> str:
        rounding = f"rounding (eps {self.eps:.1e})"
        if (first := self.first) is None:
            lines = [f"The runs agree: all {len(self.rows)} tensors differ only by {rounding}."]
        else:
            places = dict.fromkeys(_place(row) for row in self.differences)
            shown = ", ".join([*places][:3]) + f" and {len(places) - 3} more" * (len(places) > 3)
            amount = f"is off by {first.error:.1e}, where rounding explains {first.limit:.1e}"
            lines = [
                f"The runs differ by more than {rounding} in {shown}.",
                f"First is the {'backward' if '.grad' in first.key else 'forward'} of "
                f"{_place(first)}: {first.key!r} "
                f"{'is not finite, or has another shape' if math.isnan(first.error) else amount}.",
                _advice(first),
                _table(self.differences[:_MOST_SHOWN]),
            ]
            if (more := len(self.differences) - _MOST_SHOWN) > 0:
                lines.append(f"{more} more are in `differences`.")
        if self.unmatched:
            lines.append(f"Not compared, for want of a counterpart: {listed(self.unmatched)}.")
        return "\n".join(lines)

    def assert_close(self) -> None:
        """Raise an `AssertionError` that lists the differences, if there are any."""
        if self.differences:
            raise AssertionError(repr(self))

    def plot(self) -> Figure:
        """Draw each row's error beside its limit and its drift. This needs matplotlib."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 4), layout="constrained")
        axes = figure.subplots()
        least = self.eps / 10  # a log scale has no zero
        for field, style in (("drift", "C7."), ("limit", "C2_"), ("error", "C0.")):
            sizes = [max(getattr(row, field), least) for row in self.rows]
            axes.semilogy(sizes, style, label=field)
        named: set[str] = set()  # like layers get one label
        for index, row in [pair for pair in enumerate(self.rows) if pair[1].differs]:
            point = index, row.error if row.error < math.inf else 1.0
            axes.plot(*point, "rx")
            if (kind := re.sub(r"\d+", "", _place(row))) not in named and len(named) < 5:
                named.add(kind)
                label = axes.annotate(_place(row), point, (4, 6), textcoords="offset points")
                label.set(color="r", parse_math=False)
        axes.set(xlabel="rows: forward, backward, the weights' gradients", ylabel="relative error")
        figure.legend(loc="outside upper right", ncols=3, frameon=False)
        return figure


def _place(row: Row) -> str:
    return "the step" if row.module is None else repr(row.module) if row.module else "the model"


def _table(rows: Sequence[Row]) -> str:
    cells = [
        [
            row.key,
            *[f"{number:.1e}" for number in (row.error, row.limit, row.drift)],
            f"<- {_place(row)}{row.note and ': ' + row.note}" * row.differs,
        ]
        for row in rows
    ]
    return table(cells, ["key", "error", "limit", "drift", ""])


def _advice(row: Row) -> str:
    if "untapped" in row.key:
        return (
            "Taps hide it, as they do a compiler's fusion. Narrow where= until a module is named."
        )
    if "random" in row.note:
        return "Switch dropout off in both models, as with eval(), and compare again."
    if row.module is None:
        return "Look at the inputs that the steps pass, and at what they do with the output."
    if ".grad" in row.key:
        return "Look for a detach, a frozen weight, a hook or a custom backward there."
    return "Look at its weights, its settings and its own code, outside the children compared."
