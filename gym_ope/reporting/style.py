"""What the plots share: colours, axes and keys."""

from collections.abc import Iterator, Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any

from gym_ope.reporting.names import breadth, label, labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours. Shapes and dashes repeat whatever a colour says.
BLUE, ORANGE, GREEN, RED, PINK, SKY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
)
GREY, PALE = "#555555", "#BBBBBB"
SIZE = (4.4, 3.3)  # inches; legible when shrunk to a phone's width
# Text properties under which "$" and "\" mean nothing.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes(ax: "Axes | None", size: tuple[float, float] = SIZE) -> "Axes":
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def line_styles() -> Iterator[dict[str, Any]]:
    colours, dashes = (BLUE, ORANGE, GREEN, PINK, SKY, RED), ("-", "--", "-.", ":", (0, (6, 1)))
    for colour, dash in zip(cycle(colours), cycle(dashes)):
        yield {"color": colour, "linestyle": dash}


def legend(ax: "Axes", entries: Mapping[Any, Any], columns: int = 2) -> None:
    """A key from artists to names, above the plot, where it hides nothing."""
    texts = labels(entries.values(), 36)
    key = ax.legend(
        list(entries),
        [" "] * len(entries),  # Matplotlib would drop a name that starts with an underscore.
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=columns if sum(sorted(map(breadth, texts))[-2:]) <= 46 else 1,
        frameon=False,
        fontsize="small",
        borderaxespad=0.1,
        columnspacing=1.2,
    )
    for text, name in zip(key.get_texts(), texts, strict=True):
        text.set(text=name, **LITERAL)


def name_axes(ax: "Axes", x: Any, y: Any) -> None:
    ax.set_xlabel(label(x, 48), **LITERAL)
    ax.set_ylabel(label(y, 40), **LITERAL)


def named(things: Any, default: str) -> Mapping[Any, Any]:
    """A dict as it is; anything else under the name `default`."""
    if isinstance(things, Mapping) and not things:
        raise ValueError("The dict is empty, so there is nothing to plot. Give at least one entry.")
    return things if isinstance(things, Mapping) else {default: things}
