"""The style of figures for print, and saving them as SVG, PDF and PNG."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.workspace import Workspace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAGE_WIDTH_INCHES = 7.0  # two columns of a journal

_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.labelsize": 8,
    "axes.linewidth": 0.6,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a name may contain dollar signs
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "siteadapt",
}
# Without dates, a rerun writes the same bytes, which `Workspace.write_output` relies on.
_FORMAT_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"dpi": 300, "pil_kwargs": {"compress_level": 3}},
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}


@contextmanager
def create_figure(width_inches: float, height_inches: float) -> Iterator["Figure"]:
    """Yield an empty figure. Draw it and call `render_figure` inside the block, for the style."""
    import matplotlib
    from matplotlib.figure import Figure

    defaults: Any = {k: v for k, v in matplotlib.rcParamsDefault.items() if k != "backend"}
    with matplotlib.rc_context(defaults | _STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the SVG still has the text
        yield Figure((width_inches, height_inches), layout="constrained")


def render_figure(figure: "Figure") -> dict[str, bytes]:
    """Return the content of the files by format: "png" at 300 dpi, "svg" and "pdf"."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)  # or each format is drawn twice
    files = {}
    for file_format, options in _FORMAT_OPTIONS.items():
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format, **options)
        files[file_format] = buffer.getvalue()
    return files


def list_figure_paths(directory: Path, name: str) -> list[Path]:
    return [directory / f"{name}.{file_format}" for file_format in _FORMAT_OPTIONS]


def save_figure(
    workspace: Workspace, name: str, files: Mapping[str, bytes], *, keep_previous: bool = False
) -> None:
    """Write the result of `render_figure` to `<name>.<format>` in the output directory."""
    for file_format, content in files.items():
        workspace.write_output(
            workspace.directory / f"{name}.{file_format}",
            partial(write_atomically, content=content),
            keep_previous=keep_previous,
        )
