"""The plot of values with their intervals and verdicts."""

from collections.abc import Mapping, Sequence
from math import inf, isfinite
from typing import TYPE_CHECKING, Any, Protocol

from gym_ope.display import style
from gym_ope.display.style import labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKS: dict[str, dict[str, Any]] = {
    "reliable": {"color": style.BLUE, "marker": "o"},
    "caution": {"color": style.ORANGE, "marker": "D"},
    "unsupported": {"color": style.RED, "marker": "X"},
}
_REACH = 2  # how far an unsupported row may stretch the scale, in spans of the others
_MARGIN = 0.1


class Answer(Protocol):
    """What is drawn of an estimate."""

    @property
    def value(self) -> float: ...

    @property
    def verdict(self) -> str: ...

    def confidence_interval(self, level: float) -> tuple[float, float]: ...


def draw_intervals(
    rows: Sequence[tuple[Any, Answer]],
    ax: Axes,
    level: float = 0.95,
    behaviour: float | None = None,
    truth: float | Mapping[Any, float] | None = None,
) -> Axes:
    """A row for each name and its answer, with lines at the `behaviour`'s and the true value."""
    key, scale = {}, _scale([estimate for _, estimate in rows], level)
    for place, (_, estimate) in enumerate(rows):
        key[estimate.verdict] = _draw(ax, place, estimate, level, scale)
    entries: dict[Any, str] = {key[verdict]: verdict for verdict in key}
    if behaviour is not None:
        ax.axvline(behaviour, color=style.PALE, linestyle=":", zorder=0)
    if truth is not None:
        entries[_mark_truth(ax, [name for name, _ in rows], truth)] = "true value"
    ax.set_yticks(range(len(rows)), labels(name for name, _ in rows), **style.LITERAL)
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"value, with its {100 * level:g}% interval")
    ax.tick_params(axis="y", length=0)
    ax.locator_params(axis="x", nbins=5)
    ax.margins(x=_MARGIN)
    style.legend(ax, entries, columns=3)
    return ax


def _scale(estimates: list[Answer], level: float) -> tuple[float, float]:
    """The range to draw, so that one wild interval does not shrink the sound ones to dots."""
    sound = [each for each in estimates if each.verdict != "unsupported"]
    numbers = [end for each in sound for end in each.confidence_interval(level) if isfinite(end)]
    numbers += [each.value for each in (sound if len(sound) > 1 else estimates)]
    low, high = min(numbers), max(numbers)
    if not sound or low == high:
        return -inf, inf
    reach = _REACH * (high - low)
    ends = (end for each in estimates for end in (each.value, *each.confidence_interval(level)))
    near = [end for end in ends if low - reach <= end <= high + reach]
    return min(near), max(near)


def _draw(ax: Axes, place: int, estimate: Answer, level: float, scale: tuple[float, float]) -> Any:
    mark, value = _MARKS[estimate.verdict], estimate.value
    colour, anchor = mark["color"], min(max(value, scale[0]), scale[1])
    ends = estimate.confidence_interval(level)
    shown = [end if isfinite(end) and scale[0] <= end <= scale[1] else anchor for end in ends]
    ax.hlines(place, shown[0], shown[1], color=colour, lw=2)
    arrow = {"arrowstyle": "-|>", "color": colour, "lw": 2, "shrinkA": 0, "shrinkB": 1}
    for edge in {int(end > anchor) for end, at in zip(ends, shown, strict=True) if end != at}:
        ax.annotate("", (edge, place), (anchor, place), ("axes fraction", "data"), "data", arrow)
    if value != anchor:
        side, plate = "left" if value < anchor else "right", {"fc": "white", "lw": 0, "pad": 1}
        text = f"{value:,.5g}"
        ax.text(anchor, place, text, color=colour, size="small", ha=side, va="center", bbox=plate)
    point = [value] if value == anchor else []
    return ax.plot(
        point, [place] * len(point), ls="", ms=6.5, mec="white", mew=0.6, zorder=4, **mark
    )[0]


def _mark_truth(ax: Axes, names: list[Any], truth: float | Mapping[Any, float]) -> Any:
    if not isinstance(truth, Mapping):
        return ax.axvline(float(truth), color="black", linestyle="--", linewidth=1)
    if unknown := [name for name in truth if name not in names]:
        raise ValueError(f"truth names {unknown[0]!r}, which has no estimate. Choose from {names}.")
    values, places = [float(value) for value in truth.values()], list(map(names.index, truth))
    return ax.plot(values, places, "|", color="black", markersize=13, zorder=5)[0]
