"""Long-run rewards, metrics, segments, explanations, tails, plans and what the user knows."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsRegressor

import gym_ope
from gym_ope.evaluators import DR, PDIS, Auto
from gym_ope.policies import Context, replay
from gym_ope.policies.blend import Blend
from tests.coverage import covers
from tests.questions.worlds import (
    RNG,
    always,
    as_rule,
    coin,
    from_steps,
    often,
    read,
    true_value,
    visits,
    width,
)

MOVES = np.array(
    [
        [[0.9, 0.1, 0], [0.5, 0.4, 0.1], [0.1, 0.5, 0.4]],
        [[0.3, 0.7, 0], [0.05, 0.35, 0.6], [0, 0.05, 0.95]],
    ]
)


def chain(states, actions, rng):
    later = (MOVES[actions, states].cumsum(axis=1) < rng.random((len(states), 1))).sum(axis=1)
    return later, states - 0.3 * actions + rng.normal(0, 0.5, len(states))


def chain_log(seed, steps=4000, count=1):
    return from_steps(chain, np.zeros(count, int), coin, steps, seed, Discrete(3))


def chain_value(steps, gamma=1.0):
    shares, total = np.array([1.0, 0, 0]), 0
    for step in range(steps):
        total, shares = total + gamma**step * (shares @ [0, 1, 2] - 0.3), shares @ MOVES[1]
    return total


LEVEL = chain_value(501) - chain_value(500)


def tank(states, actions, rng):
    """It fills slowly: always pushing settles at 10, and the coin at 5."""
    return 0.9 * states + actions[:, None] + rng.normal(0, 0.5, states.shape), states[:, 0]


def test_the_long_run_reward_of_a_chain_is_covered():
    found = [gym_ope.evaluate(chain_log(seed, 2500), always(1), average=True) for seed in range(8)]
    assert sum(covers(each, LEVEL) for each in found) >= 7
    assert np.mean([each.value for each in found]) == pytest.approx(LEVEL, abs=0.02)
    assert width(gym_ope.evaluate(chain_log(8, 12_000), always(1), average=True)) < 0.15


def test_the_average_is_that_after_settling_and_metrics_follow():
    data = from_steps(tank, np.zeros((2, 1)), coin, 1500, 0)
    policy = gym_ope.as_policy(lambda seen: [0.3, 0.7], Discrete(2))
    found = gym_ope.compare(data, {"more": policy}, average=True, metrics="pushes")
    assert found["more"].value == pytest.approx(7, abs=0.25)
    assert covers(found["more"], 7)
    assert covers(found.behaviour, 5)
    assert found.metrics["pushes"]["more"].value == pytest.approx(0.7, abs=0.01)
    assert found.explain("more").steps["gain"].sum() == pytest.approx(
        found.difference("more").value
    )


@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_one_long_episode_gets_a_finite_interval(gamma):
    data = chain_log(0)
    found, truth = gym_ope.compare(data, {"push": always(1)}, gamma=gamma), chain_value(4000, gamma)
    assert found["push"].value == pytest.approx(truth, rel=0.05)
    assert covers(found["push"], truth)
    assert found.behaviour.value == pytest.approx(data.returns(gamma)[0])
    assert found["push"].interval == gym_ope.evaluate(data, always(1), gamma=gamma).interval
    assert gamma < 1 or found.difference("push").interval[0] > 0


def test_a_table_of_one_run_and_other_evaluators_give_the_average():
    data = chain_log(1)
    table = pd.DataFrame({"episode": 0, "step": data.steps, "observation": data.observations})
    table = gym_ope.Dataset.from_dataframe(table.assign(action=data.actions, reward=data.rewards))
    assert covers(gym_ope.evaluate(table, always(1), average=True), LEVEL)
    same = gym_ope.as_policy(lambda _: [0.5, 0.5], Discrete(2))
    found = PDIS(weighted=True).evaluate(data, same, average=True)
    assert found.value == pytest.approx(data.rewards.mean(), abs=0.04)


def test_a_reward_that_never_settles_is_flagged():
    def pile(states, actions, rng):
        return states + actions[:, None] - 0.5 + rng.normal(0, 0.1, states.shape), states[:, 0]

    def steady(states, rng):
        chances = expit(-states[:, 0])
        actions = rng.random(len(states)) < chances
        return 1 * actions, np.where(actions, chances, 1 - chances)

    found = gym_ope.evaluate(
        from_steps(pile, np.zeros((1, 1)), steady, 2000, 0), always(1), average=True
    )
    assert found.verdict == "unsupported"


def test_averages_refuse_what_has_none():
    with pytest.raises(ValueError, match="no discount"):
        gym_ope.evaluate(chain_log(0, 100), always(1), average=True, gamma=0.9)
    with pytest.raises(ValueError, match="reads the step"):
        gym_ope.evaluate(chain_log(0, 100), lambda state, step: step % 2, average=True)
    uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    with pytest.raises(gym_ope.LogError, match="never end"):
        gym_ope.evaluate(
            gym_ope.collect("SparseGrid-v0", uniform, 50, seed=0), uniform, average=True
        )


@pytest.fixture(scope="module")
def clinic():
    data = read(visits(1500, 0)[0], propensity="chance", observations=["level", "old"])
    metrics = {"cost": "cost", "double": lambda rows: 2 * rows["reward"]}
    return data, gym_ope.compare(data, {"often": as_rule(data, often)}, metrics=metrics)


def test_metrics_come_from_the_rewards_own_rollouts(clinic, monkeypatch):
    data, found = clinic
    truth = visits(100_000, 9, rule=often)[0]["cost"].mean() * 4
    assert covers(found.metrics["cost"]["often"], truth)
    assert width(found.metrics["cost"]["often"]) < 2
    assert found.metrics["double"]["often"].value == pytest.approx(
        2 * found["often"].value, abs=0.1
    )
    assert found.metrics["cost"].behaviour.value == pytest.approx(data.infos["cost"].sum() / 1500)
    assert "cost" in repr(found)
    calls = []
    rolled = gym_ope.evaluators.valuations.base.roll_out
    monkeypatch.setattr(
        "gym_ope.evaluators.valuations.base.roll_out", lambda *x: calls.append(1) or rolled(*x)
    )
    gym_ope.compare(data, [as_rule(data, often)], metrics=["cost", "level"])
    assert len(calls) == 1


@pytest.mark.parametrize("evaluator", [PDIS(), DR(), Auto()], ids=lambda each: each.name)
def test_another_reward_is_as_if_it_had_been_logged(evaluator):
    data = chain_log(0, 10, 200)
    plain = evaluator.evaluate(replace(data, rewards=data.infos["pushes"]), always(1))
    by_name = evaluator.evaluate(data, always(1), reward="pushes")
    by_rows = evaluator.evaluate(data, always(1), reward=lambda rows: rows["action"])
    listed = gym_ope.compare(data, [always(1)], evaluator=evaluator, metrics=["pushes"], n_jobs=2)
    for found in (by_name, by_rows, listed.metrics["pushes"]["policy 0"]):
        assert found.interval == pytest.approx(plain.interval)


def test_bad_rewards_are_named(clinic):
    data = clinic[0]
    cases = {
        "csot": r"no column 'csot'.*\['cost'",
        "old": "may be a repeated outcome",
        (lambda rows: rows["cost"].where(rows["step"] != 1)): "step 1: the reward",
        (lambda rows: [1, 2]): "one number for each",
    }
    for reward, message in cases.items():
        with pytest.raises(gym_ope.LogError, match=message):
            PDIS().evaluate(data, always(1), reward=reward)


def test_segments_of_a_mean_are_the_means_of_the_segments(clinic):
    data, found = clinic
    segments, returns = found.behaviour.by("old"), data.returns()
    for label, own in enumerate((returns[::2], returns[1::2])):
        assert segments[label].value == pytest.approx(own.mean())
        assert segments[label].standard_error == pytest.approx(own.std() / np.sqrt(750), rel=1e-3)
    gap = segments.contrast(0, 1)
    assert gap.standard_error == pytest.approx(
        np.hypot(*(s.standard_error for s in segments.values()))
    )
    assert segments.sizes == {0: 750, 1: 750}


def test_segments_follow_the_start_without_refitting(clinic, monkeypatch):
    monkeypatch.setattr("gym_ope.evaluators.valuations.base.roll_out", pytest.fail)
    segments, whole = (
        clinic[1].by(lambda rows: rows["level"] > 0),
        visits(200_000, 9, rule=often)[0],
    )
    starts = whole["level"][:200_000] > 0
    truths = whole.groupby("episode")["reward"].sum().groupby(starts).mean()
    for label, own in segments.items():
        assert covers(own["often"], truths[label])
        assert width(own["often"]) < 0.8
    assert (
        segments[True].metrics["cost"]["often"].value
        > segments[False].metrics["cost"]["often"].value
    )
    gains = segments.gains("often")
    assert segments.contrast(True, False, "often").value == pytest.approx(
        gains[True].value - gains[False].value
    )
    assert width(gains[True]) > width(segments[True].difference("often"))
    assert (
        len(clinic[1]["often"].by("level"))
        == len(clinic[1]["often"].by(["old", lambda r: r["level"] > 0]))
        == 4
    )
    assert list(segments.to_dataframe()["episodes"]) == list(segments.sizes.values())


def test_a_segment_that_the_log_cannot_speak_for_is_unsupported():
    rng = RNG(0)
    table = pd.DataFrame({"age": rng.uniform(20, 90, 3000)})
    table["action"] = (rng.random(3000) < 0.5 * (table["age"] < 83)).astype(int)
    table["outcome"] = rng.random(3000) < 0.5
    data = gym_ope.Dataset.from_dataframe(
        table, episode=None, observations="age", outcome="outcome"
    )
    segments = gym_ope.evaluate(data, always(1)).by(lambda rows: rows["age"] > 83)
    assert segments[True].verdict == "unsupported"
    assert width(segments[True]) > 0.9


def test_a_clusters_own_segment_has_its_own_error():
    data = read(visits(600, 0, sites=1.0)[0], cluster="site", propensity="chance")
    own = PDIS().evaluate(data, as_rule(data, expit)).by("site")[3]
    returns = data.returns()[data.clusters[data.offsets[:-1]] == 3]
    assert own.standard_error == pytest.approx(returns.std(ddof=1) / np.sqrt(len(returns)))


def test_results_without_their_log_say_so(clinic):
    copy = pickle.loads(pickle.dumps(clinic[1]))
    with pytest.raises(ValueError, match="pickled"):
        copy["often"].by("old")
    with pytest.raises(ValueError, match="compare again"):
        copy.explain("often")
    with pytest.raises(gym_ope.LogError, match="limit is 200"):
        clinic[1].by(lambda rows: rows["level"])


@pytest.mark.parametrize("horizon", [1, 3])
def test_explain_finds_a_planted_region_and_its_parts_add_up(horizon):
    rng, count = RNG(horizon), 1500
    table = pd.DataFrame({"episode": np.repeat([f"P{k}" for k in range(count)], horizon)})
    table["sex"] = rng.choice(["F", "M"], count).repeat(horizon)
    table[["age", "noise"]] = rng.uniform(20, 80, (len(table), 2))
    table["action"] = rng.choice(["drug", "none"], len(table))
    planted = (table["sex"] == "F") & (table["age"] > 60)
    table["reward"] = 3.0 * planted * (table["action"] == "drug") + rng.normal(size=len(table))
    data = gym_ope.Dataset.from_dataframe(
        table.assign(propensity=0.5), step=None, observations=["sex", "age", "noise"]
    )
    comparison = gym_ope.compare(data, {"all": data.policy_from_rows(lambda rows: "drug")})
    found, truth = comparison.explain("all"), 1.5 * horizon / 6
    region, top = found.regions.index[0], found.regions.iloc[0]
    assert "sex != M" in region
    assert float(region.partition("age > ")[2].split()[0]) == pytest.approx(60, abs=1.5)
    assert top["low"] < truth < top["high"]
    assert top["gain"] == pytest.approx(found.gain.value, rel=0.3)
    for parts in (found.regions, found.steps, found.actions):
        assert parts["gain"].sum() == pytest.approx(comparison.difference("all").value)
    assert found.episodes.index.str.startswith("P").all()
    assert found.differences["differs"].tolist() == [pytest.approx(0.5, abs=0.03)]


def test_explain_says_where_the_policies_differ(clinic):
    data = clinic[0]
    policy = as_rule(data, lambda seen: np.where(seen > 1, 0, expit(seen)))
    found = gym_ope.compare(data, {"spare": policy}).explain("spare").differences
    assert found[found["differs"] > 0.5]["decisions"].sum() == pytest.approx(
        np.mean(data.observations[:, 0] > 1), abs=0.01
    )
    assert (found.iloc[0]["behaviour mostly"], found.iloc[0]["policy mostly"]) == ("1", "0")


def test_tails_come_from_the_model_where_weights_give_none():
    data = chain_log(0, 25, 400)
    truth = from_steps(
        chain, np.zeros(40_000, int), lambda s, _: (0 * s + 1, 0 * s + 1), 25, 1, Discrete(3)
    ).returns()
    found = gym_ope.return_distribution(data, always(1))
    assert "simulated" in repr(found)
    for share in (0.1, 0.5, 0.9):
        low, high = found.quantile_interval(share)
        assert low < np.quantile(truth, share) < high < low + 12
        assert found.quantile(share) == pytest.approx(np.quantile(truth, share), abs=1.5)
    low, high = found.cvar_interval(0.1)
    assert low < np.sort(truth)[:4000].mean() < high


def test_simulated_returns_keep_to_a_yes_or_no_outcome():
    table = visits(1500, 0, steps=8)[0]
    table["well"] = (table["level"] < -2).where(table["done"])
    data = read(table.drop(columns="reward"), outcome="well")
    found = gym_ope.return_distribution(data, as_rule(data, lambda seen: 0.97 + 0 * seen))
    truth = (
        visits(50_000, 1, steps=8, rule=lambda seen: 0.97)[0].query("done")["level"] >= -2
    ).mean()
    assert "simulated" in repr(found)
    assert set(found.quantile(np.linspace(0.01, 1, 100))) == {0, 1}
    low, high = found.cdf_interval(0.5)
    assert low < truth < high < low + 0.4


def test_a_blends_propensities_are_those_of_its_draws():
    blend = Blend({"a": always(0), "b": always(1)}, np.array([0.7, 0.3]), switch=0.25)
    actions, offsets = np.array([1, 1, 0, 0]), np.array([0, 4])
    found = replay(blend, np.zeros(4, int), actions, offsets).distribution.log_prob(actions)
    assert np.exp(found) == pytest.approx([0.3, 0.75 + 0.25 * 0.3, 0.25 * 0.7, 0.75 + 0.25 * 0.7])
    space = Box(-9, 9, (1,), np.float64)
    parts = {k: gym_ope.as_policy(lambda _, k=k: [k], space, noise=1.0) for k in (0.0, 2.0)}
    mixed = (
        Blend(parts, np.array([0.5, 0.5]))
        .decide(Context(np.zeros((4000, 1)), np.zeros(4000, int)))
        .distribution
    )
    assert mixed.sample(RNG(0)).std() == pytest.approx(np.sqrt(2), rel=0.05)
    assert np.exp(mixed.log_prob(np.ones((4000, 1)))[0]) == pytest.approx(
        np.exp(-0.5) / np.sqrt(2 * np.pi)
    )


def test_following_a_plan_reaches_its_width_within_its_loss():
    env = "SparseGrid-v0"
    policies = {e: gym_ope.reference_policy(env, "safe", epsilon=e) for e in (0.1, 0.6)}
    data = gym_ope.collect(env, policies[0.1], 200, seed=0)
    values = {
        e: gym_ope.true_value(env, policy, gamma=0.98).value for e, policy in policies.items()
    }
    loss = (values[0.1] - values[0.6]) / 3
    plan = gym_ope.plan_logging(data, policies, width=2.0, max_loss=loss, gamma=0.98)
    logs = [gym_ope.collect(env, plan.policy, plan.episodes, seed=seed) for seed in range(1, 9)]
    joined = (gym_ope.Dataset.concatenate([data, more]) for more in logs)
    after = [gym_ope.compare(each, plan.policies, gamma=0.98) for each in joined]
    assert plan.current_width > 4
    assert np.mean([width(x.difference(0.1, 0.6)) for x in after]) == pytest.approx(2.0, rel=0.3)
    assert values[0.1] - np.mean([more.returns(0.98) for more in logs]) < 1.6 * loss
    assert gym_ope.plan_logging(data, policies, width=1e3, gamma=0.98).episodes == 0


def test_a_plan_for_a_table_with_one_policy_and_for_doses():
    data = read(visits(150, 0, steps=3, missing=0.2)[0])
    plan = gym_ope.plan_logging(data, {"often": as_rule(data, often)}, width=0.4)
    assert list(plan.policies) == ["often", "usual"]
    assert f"Log {plan.episodes:,} more" in repr(plan)
    space = Box(-3, 3, (1,), np.float64)
    doses = from_steps(
        lambda s, a, rng: (s, a[:, 0] + rng.normal(size=len(s))),
        RNG(0).normal(size=(100, 1)),
        lambda s, rng: (rng.uniform(-3, 3, s.shape), np.full(len(s), 1 / 6)),
        1,
        0,
        actions=space,
    )
    plan = gym_ope.plan_logging(doses, [lambda _: [0.0], lambda _: [1.0]], width=0.25)
    assert plan.episodes > 0
    with pytest.raises(ValueError, match="positive number"):
        gym_ope.plan_logging(data, [always(1)], width=0)


def swing(states, actions, rng=None, gravity=6.0):
    rate = states[:, 1] + 0.15 * (4 * actions - gravity * np.sin(states[:, 0]))
    later = np.column_stack([states[:, 0] + 0.15 * rate, 0.9 * rate])
    return later, np.cos(3 * later[:, 0])


def test_a_wrong_simulator_and_a_small_log_beat_either():
    def wrong(states, actions):
        return swing(states, actions, gravity=4.5)

    def pushed(step, first):
        return (
            from_steps(step, first, lambda s, _: (np.ones(len(s), int), np.ones(len(s))), 15, 0)
            .returns()
            .mean()
        )

    errors = []
    for seed in range(4):
        first = RNG(seed).normal(0, 0.3, (4, 2))
        data, truth = from_steps(swing, first, coin, 15, seed), pushed(swing, first)
        both, alone = (
            each.evaluate(data, always(1)).value for each in (Auto(simulator=wrong), Auto())
        )
        errors.append(np.array([both, alone, pushed(lambda s, a, _: wrong(s, a), first)]) - truth)
    both, *others = np.sqrt(np.mean(np.square(errors), axis=0))
    assert both < min(others) / 2


def test_a_simulator_fills_in_a_thin_table():
    def model(states, actions, rng):
        return (*chain(states, actions, rng), False)

    found = Auto(simulator=model).evaluate(chain_log(0, 8, 12), always(1))
    assert "worth" in found.diagnostics["method"]
    assert covers(found, chain_value(8))


def market(states, actions, rng, impact=0.0):
    """The price repeats every three steps, which its last value alone does not show."""
    price, *hidden = states.T
    later = np.column_stack([hidden[0] + impact * actions, hidden[1], price])
    return later, actions * price


def market_log(seed, **options):
    data = from_steps(
        lambda *x: market(*x, **options), RNG(seed).normal(size=(300, 3)), coin, 12, seed
    )
    seen = {name: getattr(data, name)[:, :1] for name in ("observations", "next_observations")}
    return replace(data, **seen, observation_space=Box(-np.inf, np.inf, (1,), np.float64))


def test_exogenous_columns_are_replayed():
    def after_a_rise(price, history):
        return int(len(history) > 2 and history[-3].observation[0] > 0)

    data = market_log(0)
    prices = data.observations.reshape(300, 12)
    found = Auto(exogenous=[0]).evaluate(data, after_a_rise)
    assert found.value == pytest.approx(
        np.mean((prices[:, 3:] * (prices[:, :-3] > 0)).sum(axis=1)), abs=0.02
    )
    assert covers(found, 9 / np.sqrt(2 * np.pi))
    assert found.verdict == "reliable"


def test_a_false_claim_of_exogeneity_is_caught():
    found = Auto(exogenous="observation_0").evaluate(market_log(0, impact=0.5), always(1))
    assert any("Actions move observation_0" in warning for warning in found.warnings)
    with pytest.raises(gym_ope.LogError, match="no column 'weather'"):
        Auto(exogenous=["weather"]).evaluate(market_log(0), always(1))


def test_action_features_let_rare_items_borrow_strength():
    rng, labels = RNG(0), [f"item {k}" for k in range(300)]
    features = pd.DataFrame({"size": rng.normal(size=300)}, labels)
    table = pd.DataFrame({"taste": rng.normal(size=1500), "action": rng.choice(labels, 1500)})
    table["y"] = table["taste"] * features["size"][table["action"]].to_numpy() + rng.normal(
        size=1500
    )
    data = gym_ope.Dataset.from_dataframe(
        table.assign(propensity=1 / 300),
        episode=None,
        observations="taste",
        outcome="y",
        action_labels=labels,
    )
    small, large = (features["size"] - 1).abs().idxmin(), (features["size"] + 1).abs().idxmin()
    policy, truth = (
        data.policy_from_rows(lambda rows: np.where(rows["taste"] > 0, small, large)),
        np.sqrt(2 / np.pi),
    )
    bare, described = (
        Auto(action_features=x).evaluate(data, policy) for x in (None, features[::-1])
    )
    assert abs(described.value - truth) < min(abs(bare.value - truth) / 2, 0.15)
    assert covers(described, truth)
    assert covers(bare, truth)
    assert "action_features" in bare.reason
    with pytest.raises(ValueError, match="no row for 'item 0'"):
        Auto(action_features=features[1:]).evaluate(data, policy)
    with pytest.raises(ValueError, match="held as text"):
        Auto(action_features=features.astype(str)).evaluate(data, policy)


@pytest.mark.parametrize("steps", [1, 3])
def test_any_scikit_learn_estimator_can_do_the_fitting(steps):
    data = read(visits(400, 0, steps=steps)[0])
    forest = RandomForestClassifier(10, min_samples_leaf=30)
    found = Auto(learner=[KNeighborsRegressor(20), forest]).evaluate(data, as_rule(data, often))
    assert "KNeighborsRegressor" in found.diagnostics["method"]
    assert found.diagnostics["behaviour_model"] == "RandomForestClassifier"
    assert covers(found, true_value(often, steps=steps))
    with pytest.raises(ValueError, match="Give an instance"):
        Auto(learner=KNeighborsRegressor)


def test_the_report_opens_with_the_decision_and_states_each_reason_once(tmp_path):
    table = visits(1500, 0, missing=0.2, dropout=0.2)[0].rename(columns={"cost": "<b>cost"})
    data = read(table, infos=["<b>cost", "old"])
    policies = {"often": as_rule(data, often), "usual": gym_ope.behaviour_policy(data)}
    found = gym_ope.compare(data, policies, metrics=["<b>cost"])
    page = found.report(tmp_path / "out.html", by="old").read_text(encoding="utf-8")
    header = page.partition("</header>")[0]
    assert "The log favours switching to often." in header
    assert "It changes &lt;b&gt;cost by +" in header
    assert f"about {found.e_value('often'):.2g} times (the E-value)" in header
    assert page.count("assumes no hidden confounding") == page.count("not at random") == 1
    for title in ("For whom", "Why often differs", "Calibration", "Covariate balance", "Overlap"):
        assert title in page
    assert "<b>" not in page


def test_one_long_run_has_no_distribution_of_returns():
    found = gym_ope.return_distribution(chain_log(0, 2500), always(1))
    assert found.verdict == "unsupported"
    assert "average=True" in found.estimate.reason
