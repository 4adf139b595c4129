"""Where the log has been, against where the target goes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gym_ope.batches import concatenate, is_finite_space
from gym_ope.data import Dataset
from gym_ope.dynamics import fit_dynamics
from gym_ope.dynamics.gaps import with_estimates
from gym_ope.dynamics.history import as_logged
from gym_ope.dynamics.simulation import roll_out
from gym_ope.nuisance.log import kept_log
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.states import number_rows
from gym_ope.policies.randomness import seeded_globals
from gym_ope.reporting import style
from gym_ope.reporting.plane import Plane

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROLLOUTS = 1000
_MOST_STEPS = 50_000
_TARGET_POINTS = 1200  # More would hide the log beneath them.


def plot_coverage(
    data: Dataset,
    policy: Any,
    *,
    columns: Sequence[str | int] | None = None,
    gamma: float = 1.0,
    seed: int | None = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """The log beside the target's episodes, simulated in a model that is fitted to it.

    Where states and actions recur, each point is a pair of them: how often the log has it, and
    how often the target needs it. Otherwise, or with `columns` (two names or positions), both
    sets of observations are scattered. The model knows least where the log is thin, so the
    plot shows where the target leaves the log better than what it does next.

    >>> import gym_ope
    >>> safe = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.3)
    >>> data = gym_ope.collect("SparseGrid-v0", safe, 100, seed=0)
    >>> plot_coverage(data, safe).get_xlabel()
    'logged steps with that state and action'
    """
    return draw_coverage(Problem(kept_log(data, gamma, seed), policy), style.axes(ax), columns)


def draw_coverage(
    problem: Problem,
    ax: "Axes",
    columns: Sequence[str | int] | None = None,
    target: Dataset | None = None,
) -> "Axes":
    data = problem.data
    if target is None:
        count = int(np.clip(_MOST_STEPS / data.lengths.mean(), 20, _ROLLOUTS))
        with seeded_globals(problem.log.seed):
            posed = with_estimates(problem)
            # With one step, the states are the logged starts whatever the model.
            model = fit_dynamics(posed.log, "linear" if posed.log.is_one_step else "auto")
            target = as_logged(roll_out(posed, model, count).trajectories, posed.log, data)
    recurs = is_finite_space(data.action_space) and problem.log.states is not None
    if recurs and columns is None:
        return _draw_pairs(data, target, ax)
    plane = Plane(data, columns, target)
    logged = plane.scatter_log(ax)
    simulated = plane.scatter(
        ax, target, _TARGET_POINTS, color=style.BLUE, marker="^", markersize=2.5
    )
    plane.name_axes(ax)
    style.legend(ax, {logged: "logged", simulated: "target, simulated"})
    return ax


def _draw_pairs(data: Dataset, target: Dataset, ax: "Axes") -> "Axes":
    examples, codes = number_rows(
        concatenate([(each.observations, each.actions) for each in (data, target)])
    )
    logged, needed = (
        np.bincount(part, minlength=len(examples)) for part in np.split(codes, [data.n_steps])
    )
    key = {}
    for name, chosen, marks in (
        ("logged", logged > 0, {"color": style.BLUE, "marker": "o", "alpha": 0.6, "mew": 0}),
        ("never logged", logged == 0, {"color": style.RED, "marker": "x"}),
    ):
        if (shown := chosen & (needed > 0)).any():
            points = np.unique([logged[shown], needed[shown] / len(target)], axis=1)
            share = needed[shown].sum() / needed.sum()
            key[ax.plot(*points, linestyle="", **marks)[0]] = f"{name}: {share:.1%} of steps"
    ends = np.array([max(len(data) / len(target), 1), max(logged.max(), 2)])
    key[ax.plot(ends, ends / len(data), color=style.PALE, lw=1, zorder=0)[0]] = (
        "the behaviour's rate"
    )
    ax.set_xscale("symlog", linthresh=1, linscale=0.5)
    ax.set(yscale="log", xlim=(-0.4, 2 * ends[1]), ylabel="target's visits in an episode")
    ax.set_xlabel("logged steps with that state and action")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:,.7g}")
    style.legend(ax, key)
    return ax
