"""The report's file: one HTML page that needs no other, with its figures as SVG images."""

import platform
import sys
import warnings
from base64 import b64encode
from collections.abc import Callable, Mapping
from importlib.metadata import version
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gym_ope.display import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The browser sets the text, in any script. The salt makes equal figures equal bytes.
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "gym_ope", "axes.formatter.useoffset": False}
_ALWAYS = ("gym-ope", "gymnasium", "numpy", "scipy", "numba", "scikit-learn")
_IF_LOADED = ("pandas", "torch", "stable_baselines3", "sb3_contrib")


class Picture(NamedTuple):
    title: str
    caption: str
    source: str


def report_path(path: str | PathLike[str]) -> Path:
    """Only a page may be overwritten, so that a slip cannot cost a model or a table."""
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ValueError(f"{path} is not a name for a web page. Give one such as report.html.")
    return path


def write_page(path: Path, facts: Mapping[str, Any], **sections: Any) -> Path:
    from gym_ope.display.markup import render

    page = render("report", facts={**facts, "versions": _versions()}.items(), **sections)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
    return path


def image(draw: Callable[[Axes], Axes], size: tuple[float, float] = style.SIZE) -> str:
    """A data URI. No script runs in an SVG that is shown as an image."""
    import matplotlib.style
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure, content = Figure(figsize=size), BytesIO()
        FigureCanvasSVG(figure)
        draw(style.axes(figure.subplots()))
        # A figure that keeps a layout engine is drawn twice.
        figure.tight_layout(pad=0.3)
        figure.set_layout_engine(None)
        figure.savefig(content, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{b64encode(content.getvalue()).decode()}"


def _versions() -> str:
    packages = [f"{name} {version(name)}" for name in _ALWAYS]
    packages += [f"{n} {sys.modules[n].__version__}" for n in _IF_LOADED if n in sys.modules]
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return ", ".join([*packages, system])
