"""The look that the figures share, and how they become SVG."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#999999"
OTHER_COLOURS = ("#009E73", "#CC79A7", "#56B4E9", "#E69F00", "#000000", "#F0E442", GREY)
_STYLE: Any = {
    "text.parse_math": False,  # a `$` in a class name is a dollar
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser's fonts cover scripts that matplotlib's do not
    "svg.hashsalt": "fastecb",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


class Picture(NamedTuple):
    name: str
    caption: str
    svg: str


@contextmanager
def figure_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def picture(figure: Figure, name: str, caption: str) -> Picture:
    svg = io.StringIO()
    figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
    return Picture(name, caption, svg.getvalue())
