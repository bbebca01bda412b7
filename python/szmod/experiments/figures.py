"""The shared figure style and figure output."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from szmod._core.files import write_atomically

# The Okabe-Ito palette, which is distinguishable with color blindness.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
FILE_FORMATS = ("png", "pdf")
STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.handletextpad": 1.2,
    "lines.markersize": 4,
    "pdf.fonttype": 42,
}


@contextmanager
def create_figure(directory: Path, name: str, width: float, height: float) -> Iterator[Figure]:
    """Yields a figure of `width` x `height` inches, then saves it as PNG and PDF."""
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure((width, height), layout="constrained")
        yield figure
        for file_format in FILE_FORMATS:
            with write_atomically(directory / f"{name}.{file_format}") as temporary:
                figure.savefig(temporary, format=file_format, dpi=150)


def remove_figure(directory: Path, name: str) -> None:
    for file_format in FILE_FORMATS:
        (directory / f"{name}.{file_format}").unlink(missing_ok=True)


def add_shared_legend(figure: Figure) -> None:
    """Adds a one-row legend below the panels, without duplicate labels."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=len(entries))
