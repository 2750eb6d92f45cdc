"""Rewrites the tables and the chart that are made from `benchmarks/results/`.

A page marks a table's place with `<!-- name -->` and `<!-- end -->`.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tabulate import tabulate

from fastecb.engine.bench.ladder import BASELINES
from fastecb.engine.bench.report import NETS, ladder_table

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

Report = dict[str, Any]


def reports() -> list[Report]:
    """GPUs first."""
    found = [
        json.loads(path.read_text()) for path in sorted((ROOT / "benchmarks" / "results").glob("*.json"))
    ]
    return sorted(found, key=lambda report: "threads" in report["hardware"])


def _machine(report: Report) -> str:
    hardware = report["hardware"]
    return hardware["device"] + (f", {hardware['threads']} cores" if "threads" in hardware else "")


def _title(report: Report, ladder: Report) -> str:
    return f"{_machine(report)}; {NETS[ladder['sizes']['cnn']]}, batch {ladder['sizes']['batch_size']}"


def _ladders() -> list[tuple[Report, Report]]:
    pairs = [(report, ladder) for report in reports() for ladder in (report, report.get("resnet50", {}))]
    return [(report, ladder) for report, ladder in pairs if "adapt_step_ms" in ladder]


def _table(rows: list[dict[str, Any]]) -> str:
    return tabulate(rows, "keys", "github", disable_numparse=True, missingval="-")


def headline() -> str:
    """How many times as fast our adaptation step is, in each precision that was timed."""
    titles = {"authors": "Against the authors' way", "autocast_compile": "Against autocast and compile"}
    rows = []
    for report, ladder in _ladders():
        for name, precision in (("fastecb", ladder["precision"]), ("fastecb_fp32", "fp32")):
            ratios = ladder["adapt_speedup"].get(name, {})
            row = {
                "Hardware": _machine(report),
                "CNN": NETS[ladder["sizes"]["cnn"]],
                "Batch": ladder["sizes"]["batch_size"],
                "Precision": precision.replace("fp", "float"),
            }
            # The peer runs in bf16, so it is no measure of a float32 step.
            shown = [other for other in ratios if other == "authors" or precision == "bf16"]
            rows += [row | {titles[other]: f"**{ratios[other]:.2f}x**" for other in shown}] * bool(shown)
    return _table(rows)


def ladders() -> str:
    sections = []
    for report, ladder in _ladders():
        title = f"{_title(report, ladder)}; torch {report['versions']['torch']}"
        sections += [f"**{title}**", ladder_table(ladder)]
    return "\n\n".join(sections)


TABLES: dict[str, Callable[[], str]] = {"headline": headline, "ladders": ladders}


def rewritten(page: Path) -> str:
    pattern = rf"<!-- ({'|'.join(TABLES)}) -->.*?<!-- end -->"
    text = page.read_text(encoding="utf-8")
    return re.sub(
        pattern, lambda m: f"<!-- {m[1]} -->\n{TABLES[m[1]]()}\n<!-- end -->", text, flags=re.DOTALL
    )


def draw_chart(path: Path) -> None:
    """A panel for each of the first machine's ladders."""
    first = reports()[0]
    shown = [ladder for report, ladder in _ladders() if report == first]
    heights = [0.9 + 0.32 * len(ladder["adapt_step_ms"]) for ladder in shown]
    figure = Figure(figsize=(7.5, sum(heights)), layout="constrained")
    panels = figure.subplots(len(shown), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, ladder in zip(panels, shown, strict=True):
        times = ladder["adapt_step_ms"]
        colours = ["#9aa0a6" if name in BASELINES else "#1a73e8" for name in times]
        bars = axes.barh(list(times), list(times.values()), color=colours)
        axes.bar_label(bars, fmt="{:,.0f} ms", padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(f"Adaptation step with ViT-B/16: {_title(first, ladder)}", fontsize=10)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(rewritten(each), encoding="utf-8")
    draw_chart(ROOT / "docs" / "images" / "ladder.png")
