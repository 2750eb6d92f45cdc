"""The tables as Markdown, LaTeX and CSV."""

import re
from collections.abc import Sequence

from tabulate import tabulate

from fastecb.engine.reporting.tables import CLASS_MEAN_COLUMN, MINUTES_COLUMN, Table
from fastecb.engine.text_formats import as_csv, markdown_text

# A character for private use, which `printable` has spelt out of any user's text.
_MARK = "\ue000"
_BEST = re.compile(f"{_MARK}(.*?){_MARK}")


def _marked(text: str) -> str:
    return f"{_MARK}{text}{_MARK}"


def _laid_out(cells: list[list[str]], form: str) -> str:
    alignment = ["left"] + ["right"] * (len(cells[0]) - 1)
    return tabulate(cells, "firstrow", form, disable_numparse=True, colalign=alignment)


def to_markdown(tables: Sequence[Table], left_out: Sequence[str]) -> str:
    blocks = []
    for table in tables:
        cells = [
            [_BEST.sub(r"**\1**", markdown_text(cell)) for cell in row] for row in table.as_text(_marked)
        ]
        blocks += [
            f"## {markdown_text(table.title)}",
            _laid_out(cells, "pipe"),
            *map(markdown_text, table.notes),
        ]
    if left_out:
        blocks += ["## Left out", "\n".join(f"- {markdown_text(line)}" for line in left_out)]
    return "\n\n".join(blocks) + "\n"


def to_latex(tables: Sequence[Table], left_out: Sequence[str]) -> str:
    """A bare `tabular` for each, to `\\input` into a float. Titles and notes are comments."""
    lines = ["% Needs \\usepackage{booktabs}.", *(f"% Left out: {line}" for line in left_out)]
    for table in tables:
        lines += ["", *(f"% {line}" for line in (table.title, *table.notes))]
        lines.append(_BEST.sub(r"\\textbf{\1}", _laid_out(table.as_text(_marked), "latex_booktabs")))
    return "\n".join(lines) + "\n"


def to_csv(tables: Sequence[Table]) -> str:
    columns = list(dict.fromkeys(column for table in tables for column in table.columns))
    columns.sort(key=(CLASS_MEAN_COLUMN, MINUTES_COLUMN).__contains__)  # after every table's tasks
    header = ["table", "method", "kind", *(f"{c}{part}" for c in columns for part in ("", " std", " seeds"))]
    rows = []
    for table in tables:
        for row in table.rows:
            cells = (row.cells.get(c, (None,) * 3) if c in table.columns else (None,) * 3 for c in columns)
            numbers = (number if number is None else round(number, 3) for cell in cells for number in cell)
            rows.append([table.title, row.method, row.kind, *numbers])
    return as_csv(header, rows)
