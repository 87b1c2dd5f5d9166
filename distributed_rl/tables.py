"""A table of text and figures, for a terminal, a spreadsheet or a paper."""

import csv
import io
import re
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable

from distributed_rl.intervals import Estimate

WIDEST = 100_000  # a narrow terminal should wrap lines, not drop digits
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # or `\\` takes them as its own
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r'\texttt{"}'}
    | {"'": r"\textquotesingle{}", "`": r"\textasciigrave{}", "–": "--", "†": r"$^\dagger$"}
    | {"−": "$-$", "ε": r"$\varepsilon$", "α": r"$\alpha$", "λ": r"$\lambda$"}
)


class Table(NamedTuple):
    name: str
    """Fit for a file."""
    caption: str
    header: list[str]
    rows: list[list[Any]]
    """A column's cells are all `Estimate`s, or none is."""
    names: int = 1
    """How many columns, from the left, hold names and not numbers."""

    def texts(self, minus: str = "-") -> list[list[str]]:
        def text(cell: Any) -> str:
            if isinstance(cell, Estimate):
                return str(cell).replace("-", minus)
            return f"{cell:,}" if type(cell) is int else "–" if cell is None else str(cell)

        return [[text(cell) for cell in row] for row in self.rows]

    def values(self) -> list[list[Any]]:
        """The header and the rows, unrounded, with a column for each end of an interval."""
        columns = []
        for name, *cells in zip(self.header, *self.rows, strict=True):
            if not any(isinstance(cell, Estimate) for cell in cells):
                columns.append([name, *cells])
                continue
            columns.append([name, *(cell.value for cell in cells)])
            if any(cell.interval for cell in cells):
                lows, highs = zip(*(cell.interval or (None, None) for cell in cells), strict=True)
                columns += [[f"{name} low", *lows], [f"{name} high", *highs]]
            if any(cell.interval and cell.over_episodes for cell in cells):
                columns.append([f"{name} over episodes", *(cell.over_episodes for cell in cells)])
        return [list(row) for row in zip(*columns, strict=True)]

    def show(self) -> None:
        columns = [
            Column(name, justify="left" if place < self.names else "right")
            for place, name in enumerate(self.header)
        ]
        table = RichTable(*columns, box=None)
        for row in self.texts():
            table.add_row(*row)
        Console(markup=False, emoji=False, width=WIDEST).print(table, "")

    def latex(self) -> str:
        """A `tabular` with the rules of the booktabs package, under its caption as a comment."""

        def line(cells: list[str]) -> str:
            plain = (re.sub(r"[\s\x00-\x1f\x7f]+", " ", cell) for cell in cells)
            escaped = (re.sub("-(?=-)", "-\0", cell).translate(_LATEX) for cell in plain)
            return " & ".join(escaped).replace("\0", "{}") + r" \\"  # `--` would be a dash

        alignment = "l" * self.names + "r" * (len(self.header) - self.names)
        lines = [f"% {' '.join(self.caption.split())}", rf"\begin{{tabular}}{{{alignment}}}"]
        lines += [r"\toprule", line(self.header), r"\midrule", *map(line, self.texts("−"))]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def to_csv(rows: list[list[Any]]) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def guarded(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        cell = cell.replace("\r", "\n")  # the writer would not quote it
        return f"'{cell}" if re.match(r"\s*[=+@-]", cell) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(guarded, row) for row in rows)
    return text.getvalue()
