from collections import Counter
from io import BytesIO
from math import inf

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot

import gym_ope
from gym_ope.display.style import breadth, labels
from gym_ope.errors import printable
from gym_ope.evaluators import PDIS, SCOPE, GreedyMoE
from gym_ope.inference import Concern, Estimate, Uncertainty
from gym_ope.reporting import (
    plot_coverage,
    plot_effective_sample_size,
    plot_estimates,
    plot_potential,
    plot_returns,
    plot_rollouts,
    plot_weight_tail,
)
from tests.decisions.support import GAMMA, GRID, bandit_log, grid_log, picking_one, safe
from tests.reporting.support import COST, NAMES, WARD, WARDS, keyed, odd_table


def near(value, error=0.1, **options):
    return Estimate(value=value, uncertainties=(Uncertainty(value, error),), **options)


def ticks(axis):
    return [text.get_text() for text in axis.get_ticklabels()]


def render(ax):
    ax.figure.savefig(BytesIO(), format="png")


def test_a_comparison_is_drawn_best_first_with_its_intervals(ax):
    comparison = gym_ope.Comparison({"old": near(1.0), "new": near(2.0, 0.3)}, near(1.5))
    assert plot_estimates(comparison, truth={"old": 0.9}, level=0.8, ax=ax) is ax
    assert ticks(ax.yaxis) == ["new", "(behaviour)", "old"]
    assert ax.yaxis_inverted()
    ends = ax.collections[0].get_segments()[0][:, 0]
    assert tuple(ends) == comparison["new"].confidence_interval(0.8)
    assert ax.lines[-1].get_xydata().tolist() == [[0.9, 2]]


def test_unbounded_ends_are_arrows_that_leave_the_scale_alone(ax):
    doubt = (Concern("unsupported", "No overlap."),)
    estimates = [near(1.0, inf, concerns=doubt, limits=(0, inf), evaluator="IS"), near(2.0)]
    render(plot_estimates(estimates, ax=ax))
    assert [arrow.xy for arrow in ax.texts] == [(1, 0)]
    assert -1 < ax.get_xlim()[0] <= 0
    assert 2.19 < ax.get_xlim()[1] < 3
    assert keyed(ax) == ["unsupported", "reliable"]
    assert ax.lines[0].get_marker() != ax.lines[1].get_marker()


def test_a_wild_unsupported_estimate_runs_off_the_scale_of_the_sound_ones(ax):
    doubt = (Concern("unsupported", "No overlap."),)
    wide, far = near(1.5, 1e4, concerns=doubt), near(-1234.0, concerns=doubt)
    render(plot_estimates([near(1.0), near(2.0), wide, far], ax=ax))
    assert 0.5 < ax.get_xlim()[0] < 0.8 < 2.2 < ax.get_xlim()[1] < 2.5
    *arrows, written = ax.texts
    assert [arrow.xy for arrow in arrows] == [(0, 2), (1, 2), (0, 3)]
    assert written.get_text() == "-1,234"
    assert [line.get_xdata().tolist() for line in ax.lines] == [[1], [2], [1.5], []]


def test_one_sound_estimate_is_no_scale_for_the_values_of_the_rest(ax):
    doubt = (Concern("unsupported", "No overlap."),)
    render(plot_estimates([near(1.0), near(50.0, concerns=doubt)], ax=ax))
    assert (ax.get_xlim()[1] > 50.1, list(ax.texts)) == (True, [])


def test_a_plot_with_no_axes_makes_its_own_figure():
    first, second = plot_estimates(near(1.0)), plot_estimates(near(1.0))
    assert first.figure is not second.figure
    pyplot.close("all")


def test_weights_match_a_count_by_hand(ax):
    data, target = bandit_log([1, 0, 0, 0], [1, 0, 0, 0]), picking_one(0.75)
    sizes = plot_effective_sample_size(data, target, ax=ax).lines[0].get_ydata()
    assert sizes == pytest.approx([3**2 / (1.5**2 + 3 * 0.5**2)])
    ax.clear()
    shares = plot_weight_tail(data, target, ax=ax).lines[0].get_ydata()
    assert shares == pytest.approx(100 * np.array([1.5, 2, 2.5, 3]) / 3)


def test_a_policy_with_no_weight_is_said_to_have_none(ax):
    data, target = bandit_log([0, 0, 0], [1, 0, 2]), picking_one(1.0)
    render(plot_weight_tail(data, {"other": target}, ax=ax))
    assert keyed(ax)[0] == "other: no weight"
    ax.clear()
    render(plot_returns(gym_ope.return_distribution(data, target), ax=ax))
    assert np.isnan(ax.lines[0].get_ydata()).all()
    assert keyed(ax)[0] == "target: unsupported"


def test_returns_are_drawn_beside_the_logged_ones(ax):
    returns = gym_ope.return_distribution(bandit_log([1, 0, 0, 0], [5, 0, 0, 1]), picking_one(0.75))
    target, logged = plot_returns(returns, ax=ax).lines
    assert target.get_xdata()[1:-1].tolist() == [0, 1, 5]
    assert target.get_ydata() == pytest.approx([0, 1 / 3, 1 / 2, 1, 1])
    assert logged.get_ydata() == pytest.approx([0, 1 / 2, 3 / 4, 1, 1])


def test_coverage_counts_the_pairs_that_the_log_lacks(ax):
    plot_coverage(bandit_log([0] * 40, np.arange(40)), picking_one(0.25), ax=ax)
    (logged,), (lacking,) = (line.get_xydata() for line in ax.lines[:2])
    assert logged == pytest.approx([40, 0.75], abs=0.05)
    assert lacking == pytest.approx([0, 0.25], abs=0.05)
    assert keyed(ax)[1] == f"never logged: {lacking[1]:.1%} of steps"


def test_coverage_is_not_drawn_over_a_flag_where_there_are_measurements(ax):
    rng, rows = np.random.default_rng(0), np.arange(300)
    actions = rng.integers(2, size=300)
    frame = pd.DataFrame({"episode": rows // 3, "step": rows % 3, "action": actions})
    x, y = rng.normal(size=(2, 300))
    frame = frame.assign(treated=np.roll(actions, 1), x=x, y=y, reward=x, propensity=0.5)
    data = gym_ope.Dataset.from_dataframe(frame, observations=["treated", "x", "y"])
    plot_coverage(data, lambda _: 1, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", "y")


def test_the_potential_fills_the_visited_cells(ax):
    estimate = SCOPE(potential=np.arange(12.0)).evaluate(grid_log(), safe(0.1), gamma=GAMMA)
    cells = plot_potential(estimate, grid_log(), shape=(3, 4), ax=ax).images[0].get_array()
    assert cells.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, None]]


def test_the_potential_of_measurements_is_binned_over_the_chosen_columns(ax):
    data = odd_table()
    estimate = SCOPE(potential=lambda batch: batch[WARD] * 3.0).evaluate(data, lambda _: 0)
    plot_potential(estimate, data, columns=[COST, WARD], ax=ax)
    means = ax.collections[0].get_array()
    assert [set(row.compressed()) for row in means] == [{0}, {3}]


def test_the_potential_is_shown_over_the_columns_that_move_it(ax):
    data = gym_ope.collect("CartPole-v1", lambda _: [0.5, 0.5], 30, seed=0)
    shaped = SCOPE(potential=lambda batch: batch[:, 0] ** 2 / 0.01 + batch[:, 2] ** 2 / 0.01)
    plot_potential(shaped.evaluate(data, lambda _: [0.5, 0.5]), data, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("observation_0", "observation_2")


def test_each_simulated_step_takes_the_colour_of_its_expert(ax):
    behaviour = gym_ope.reference_policy("Navigation-v0", "behaviour", epsilon=0.3)
    data = gym_ope.collect("Navigation-v0", behaviour, 20, seed=0)
    estimate = GreedyMoE(experts=["linear", "nearest"], n_rollouts=10).evaluate(
        data, gym_ope.reference_policy("Navigation-v0", "target")
    )
    plot_rollouts(estimate, data, ax=ax)
    assert keyed(ax) == ["logged", *labels(estimate.expert_names, 36), "start"]
    lines = [line for line in ax.lines if line.get_linestyle() != "None"]
    assert len({line.get_color() for line in lines}) == 2
    for expert, line in enumerate(lines):
        drawn = line.get_xydata().reshape(-1, 3, 2)[:, 1]
        assert (drawn == estimate.trajectories.next_observations[estimate.experts == expert]).all()


def test_images_are_shown_by_their_principal_components(ax):
    images = np.random.default_rng(0).integers(256, size=(30, 20, 20), dtype=np.uint8)
    ones = np.ones(30, int)
    data = gym_ope.Dataset.from_arrays(
        episode=np.arange(30),
        observations=images,
        actions=ones,
        rewards=images[:, 0, 0],
        next_observations=images,
        terminated=ones,
        truncated=0 * ones,
        propensities=ones / 2,
        observation_space=gym.spaces.Box(0, 255, (20, 20), np.uint8),
        action_space=gym.spaces.Discrete(2),
    )
    estimate = SCOPE(potential=lambda batch: batch[:, 0, 0] / 2).evaluate(data, lambda _: 1)
    assert plot_potential(estimate, data, ax=ax).get_ylabel() == "component 2"


def test_names_that_look_like_mathematics_are_drawn_as_they_are(ax):
    render(plot_estimates({name: near(1.0) for name in NAMES[1:]}, ax=ax))
    assert ticks(ax.yaxis) == NAMES[1:]
    ax.clear()
    render(plot_weight_tail(grid_log(), dict.fromkeys(NAMES, safe(0.3)), ax=ax))
    assert keyed(ax)[:3] == NAMES
    ax.clear()
    render(plot_coverage(odd_table(), lambda _: [0.5, 0.5, 0], ax=ax))
    assert (ax.get_xlabel(), ax.get_ylabel(), ticks(ax.yaxis)) == (COST, WARD, WARDS)


@given(st.lists(st.text(max_size=60)))
def test_labels_are_short_and_printable(names):
    assert all(breadth(text) <= 24 and text == printable(text) for text in labels(names))


def test_the_spaces_and_joiners_of_other_scripts_are_kept_and_controls_are_not():
    assert printable("a\u3000b\u200cc\u202e\n") == "a\u3000b\u200cc\\u202e\\n"


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("letter", ["w", "W", "\u65b9"])
def test_long_names_in_wide_letters_leave_room_for_the_plot(letter):
    names = [f"{letter * 40}{number}{letter * 40}" for number in range(2)]
    render(ax := plot_estimates(dict.fromkeys(names, near(1.0))))
    assert ax.get_position().width > 0.3
    assert len(set(ticks(ax.yaxis))) == 2
    pyplot.close("all")


def test_long_paths_that_differ_in_the_middle_keep_distinct_labels():
    paths = [f"experiments/cartpole/seed_{seed}/checkpoints/best_model.zip" for seed in range(12)]
    assert set(Counter(labels(paths)).values()) == {1}


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda data, estimate: plot_estimates([]), "dict or list of estimates"),
        (lambda data, estimate: plot_estimates(estimate, truth={"a": 1}), "no estimate"),
        (lambda data, estimate: plot_returns(estimate), "return_distribution"),
        (lambda data, estimate: plot_weight_tail(data, {}), "empty"),
        (lambda data, estimate: plot_weight_tail(data, {"odd": np.ones((2, 2))}), "^odd: "),
        (lambda data, estimate: plot_potential(estimate, data), "SCOPE"),
        (lambda data, estimate: plot_rollouts(estimate, data), "from Auto, ModelRollout"),
        (lambda data, estimate: plot_coverage(data, safe(0), columns=["x", 0]), "'observation'"),
        (
            lambda data, _: plot_potential(SCOPE().evaluate(data, safe(0)), data, shape=(2, 2)),
            r"Discrete\(12\)",
        ),
    ],
)
def test_wrong_input_names_the_remedy(draw, message):
    data = gym_ope.collect(GRID, safe(0.4), 20, seed=0)
    with pytest.raises(ValueError, match=message):
        draw(data, PDIS().evaluate(data, safe(0.3)))
    pyplot.close("all")
