"""What the plots share: colours, axes, keys, and users' names as text that is safe and fits."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, cycle
from os.path import commonprefix
from typing import TYPE_CHECKING, Any
from unicodedata import east_asian_width

from gym_ope.errors import printable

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


def axes(ax: Axes | None, size: tuple[float, float] = SIZE) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def size_for(n_rows: int) -> tuple[float, float]:
    return SIZE[0], 1.0 + min(0.3 * n_rows, 2.0 + 0.2 * n_rows)


def line_styles() -> Iterator[dict[str, Any]]:
    colours, dashes = (BLUE, ORANGE, GREEN, PINK, SKY, RED), ("-", "--", "-.", ":", (0, (6, 1)))
    for colour, dash in zip(cycle(colours), cycle(dashes)):
        yield {"color": colour, "linestyle": dash}


def legend(ax: Axes, entries: Mapping[Any, Any], columns: int = 2) -> None:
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


def name_axes(ax: Axes, x: Any, y: Any) -> None:
    ax.set_xlabel(label(x, 48), **LITERAL)
    ax.set_ylabel(label(y, 40), **LITERAL)


def named(things: Any, default: str) -> Mapping[Any, Any]:
    """A dict as it is; anything else under the name `default`."""
    if isinstance(things, Mapping) and not things:
        raise ValueError("The dict is empty, so there is nothing to plot. Give at least one entry.")
    return things if isinstance(things, Mapping) else {default: things}


def breadth(text: str) -> float:
    """About how many small Latin letters would fill the same room."""
    return sum(2 if east_asian_width(c) in "WF" else 1.5 if c.isupper() else 1 for c in text)


def label(name: Any, room: int = 24) -> str:
    """A long name loses its middle, because paths and checkpoints differ at their ends."""
    if breadth(text := printable(name)) <= room:
        return text
    head = _start(text, room // 3)
    return f"{head}…{_start(text[::-1], room - 1 - breadth(head))[::-1]}"


def labels(names: Iterable[Any], room: int = 24) -> list[str]:
    """A name that would look like another once shortened starts where they differ."""
    texts = [printable(name) for name in names]
    alike: dict[str, list[str]] = {}
    for text in texts:
        alike.setdefault(label(text, room), []).append(text)

    def distinct(text: str) -> str:
        if len(others := set(alike[label(text, room)])) > 1:
            shared = commonprefix(list(others))  # noqa: RUF071 (names need not be paths)
            kept = len(_start(shared[::-1], 4))
            text = f"…{text[len(shared) - kept :]}"
        return label(text, room)

    return list(map(distinct, texts))


def _start(text: str, room: float) -> str:
    return text[: sum(used <= room for used in accumulate(map(breadth, text)))]
