"""Accuracy and coverage of the questions beyond one value, on worlds with known answers.

python benchmarks/questions.py --logs 30 [STUDY ...]
"""

import argparse
import time
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from operations import Battery, Catalogue, Inventory, Offers, Pendulum, Queue
from records import summary

import gym_ope
from gym_ope.evaluators import Auto

METRICS = ["revenue", "cost", "lost", "held", "orders"]


def row(name, truth, value, interval=(np.nan, np.nan), **more):
    return {
        "of": name,
        "truth": truth,
        "value": value,
        "low": interval[0],
        "high": interval[1],
        **more,
    }


def found(name, truth, estimate, **more):
    return row(name, truth, estimate.value, estimate.interval, **more)


def timed(function, *arguments, **options):
    started = time.process_time()
    return function(*arguments, **options), time.process_time() - started


@cache
def known(function, *arguments):
    return function(*arguments)


def endless_worlds():
    queue, battery = Queue(), Battery()
    return {
        "queue": (queue, queue.admit([1, 2, 3], epsilon=0.3), queue.admit([0, 2, 4]), 20_000),
        "battery": (battery, battery.timer(0.5, noise=0.5), battery.timer(0.8), 8760),
    }


def endless_truth(name):
    world, _, target, steps = endless_worlds()[name]
    return world.value(target, 1000, steps) / steps


def long_run(rng):
    for name, (world, behaviour, target, steps) in endless_worlds().items():
        data, truth = world.log(behaviour, 1, rng, steps), known(endless_truth, name)
        yield found(f"{name}, a step", truth, gym_ope.evaluate(data, target, average=True))
        if name == "queue":
            yield found("queue, in all", truth * steps, gym_ope.evaluate(data, target))
        else:
            replayed = Auto(exogenous=[1, 2, 3]).evaluate(data, target, average=True)
            yield found("battery, a step, with its prices exogenous", truth, replayed)


def stock_truth():
    return Inventory().outcomes(Inventory().base_stock(34, 12), 200_000)


def stock_log(rng, count=300):
    world = Inventory()
    return world.log(world.base_stock(38, 6, jitter=6), count, rng), world.base_stock(34, 12)


def tenth(sizes):
    return np.clip(((sizes - 0.7) / 0.06).astype(int), 0, 9)


def stock(rng):
    """Metrics, segments and tails, from one log of 300 years."""
    (data, target), (first, totals) = stock_log(rng), known(stock_truth)
    comparison = gym_ope.compare(data, {"new": target}, metrics=METRICS)
    for name, each in {"reward": comparison, **comparison.metrics}.items():
        yield found(name, totals[name].mean(), each["new"])
    segments = comparison["new"].by(lambda rows: tenth(rows["observation_4"]))
    truths = pd.Series(totals["reward"]).groupby(tenth(first[:, 4])).mean()
    intervals = segments.simultaneous_intervals()
    for label, estimate in segments.items():
        yield found("a segment", truths[label], estimate)
    is_held = all(low <= truths[label] <= high for label, (low, high) in intervals.items())
    yield row("all ten segments at once", 0, 0, (0, 0) if is_held else (1, 1))
    yield found("last segment less first", truths[9] - truths[0], segments.contrast(9, 0))
    yield from tails("stock", data, target, totals["reward"])


def tails(name, data, target, returns):
    each, cut = gym_ope.return_distribution(data, target), np.quantile(returns, 0.1)
    yield row(f"{name}, 10% quantile", cut, each.quantile(0.1), each.quantile_interval(0.1))
    worst = np.sort(returns)[: len(returns) // 10].mean()
    yield row(f"{name}, worst tenth", worst, each.cvar(0.1), each.cvar_interval(0.1))


def queue_returns():
    return Queue().outcomes(Queue().admit([0, 2, 4]))[1]["reward"]


def queue_tails(rng):
    world = Queue()
    data = world.log(world.admit([3, 3, 3], epsilon=0.5), 500, rng)
    yield from tails("queue", data, world.admit([0, 2, 4]), known(queue_returns))


def speed(rng):
    """Ratios of CPU time, each on a log with nothing fitted."""
    data, target = stock_log(rng)
    gym_ope.compare(data[:40], {"new": target}, metrics=METRICS)
    *each, five, none = (
        timed(gym_ope.compare, replace(data), {"new": target}, metrics=names)[1]
        for names in (*METRICS, METRICS, ())
    )
    yield row("five metrics over the mean of each alone", 1, five / np.mean(each))
    yield row("five metrics over none", 1, five / none)
    estimate, seconds = timed(gym_ope.evaluate, replace(data), target)
    one, ten = (
        seconds + timed(lambda by=by: repr(estimate.by(by)))[1]
        for by in (
            lambda rows: rows["observation_4"] > 0,
            lambda rows: tenth(rows["observation_4"]),
        )
    )
    yield row("ten segments over one", 1, ten / one)


def planted(rng):
    for horizon, count in ((1, 4000), (4, 1500)):
        world = Offers(horizon)
        behaviour = world.policy(lambda seen: np.tile([0.7, 0.3, 0, 0, 0, 0], (len(seen), 1)))
        data = world.log(behaviour, count, rng)
        explanation = gym_ope.compare(data, {"new": world.always(1)}).explain("new")
        rows = pd.DataFrame(world.start(200_000, rng)).add_prefix("observation_")
        gains = 2 * 0.7 * horizon * world.responds(rows.to_numpy())
        for region, part in explanation.regions.iterrows():
            inside = rows.eval(region) if region != "everywhere" else gains > -1
            truth = np.mean(gains * inside)
            yield row(f"H={horizon}, a region", truth, part["gain"], (part["low"], part["high"]))
        top = explanation.regions.index[0]
        inside = rows.eval(top) if top != "everywhere" else gains > -1
        overlap = np.mean(inside & (gains > 0)) / np.mean(inside | (gains > 0))
        yield row(f"H={horizon}, top region's overlap with the planted", 1, overlap)
        for part in explanation.steps.itertuples():
            yield row(
                f"H={horizon}, a step", gains.mean() / horizon, part.gain, (part.low, part.high)
            )


def simulator_worlds():
    stock, swing, queue = Inventory(), Pendulum(), Queue()
    return {
        "stock": (
            stock,
            Inventory(0.8),
            stock.base_stock(38, 6, jitter=6),
            stock.base_stock(34, 12),
            6,
        ),
        "pendulum": (swing, Pendulum(4.8), swing.push(0.8, noise=0.5), swing.push(1.6), 5),
        "queue": (
            queue,
            Queue(0.48),
            queue.admit([3, 3, 3], epsilon=0.5),
            queue.admit([0, 2, 4]),
            10,
        ),
    }


def simulator_truths(name):
    world, wrong, _, target, _ = simulator_worlds()[name]
    return world.value(target), wrong.value(target)


def simulator(rng):
    for name, (world, wrong, behaviour, target, count) in simulator_worlds().items():
        data, (truth, alone) = world.log(behaviour, count, rng), known(simulator_truths, name)

        def model(observations, actions, rng, wrong=wrong):
            return *wrong.step(observations, actions, rng)[:2], False

        yield row(f"{name}, simulator alone", truth, alone)
        yield found(f"{name}, log alone", truth, gym_ope.evaluate(data, target))
        yield found(f"{name}, both", truth, Auto(simulator=model).evaluate(data, target))


def price_truth(tide):
    return Battery(tide).value(Battery().threshold(40, 60), 200_000)


def exogenous(rng):
    for name, tide in (("plain prices", 0), ("a hidden tide", 20)):
        world = Battery(tide)
        data, target = world.log(world.timer(0.5, noise=0.5), 2000, rng), world.threshold(40, 60)
        for label, evaluator in (("modelled", Auto()), ("replayed", Auto(exogenous=[1, 2, 3]))):
            yield found(
                f"{name}, {label}", known(price_truth, tide), evaluator.evaluate(data, target)
            )


def click_truth():
    return Catalogue().value(Catalogue().ranker(), 400_000)


def items(rng):
    world = Catalogue()
    data = world.log(world.ranker(epsilon=1.0), 10_000, rng)
    for label, features in (("ids alone", None), ("with features", world.features)):
        estimate = Auto(action_features=features).evaluate(data, world.ranker())
        yield found(label, known(click_truth), estimate)


def planning_worlds():
    offers, queue = Offers(cost=0.5), Queue()
    rules = {"old": offers.always(0), "new": offers.always(1)}
    limits = {"old": queue.admit([1, 2, 3]), "new": queue.admit([0, 0, 6])}
    return {"offers": (offers, rules, 0.6, 0.3), "queue": (queue, limits, 4.0, 5.0)}


def width_of(data, policies):
    gap = gym_ope.compare(data, policies).difference("new", "old")
    return gap.interval[1] - gap.interval[0], gap


def planning(rng):
    """Epsilon-greedy around the old policy loses as much as the plan truly does."""
    for name, (world, policies, width, loss) in planning_worlds().items():
        old, new = (world.value(policy, 40_000) for policy in policies.values())
        data = world.log(gym_ope.as_policy(policies["old"], epsilon=0.1), 300, rng)
        plan = gym_ope.plan_logging(data, policies, width=width, max_loss=loss)

        def after(policy, count, world=world, data=data, policies=policies):
            more = world.log(policy, max(count, 1), rng)
            return width_of(gym_ope.Dataset.concatenate([data, more]), policies)

        reached, gap = after(plan.policy, plan.episodes)
        worth = world.value(plan.policy, 40_000)
        usual = world.value(gym_ope.as_policy(policies["old"], epsilon=0.1), 40_000)
        yield row(f"{name}, width over promised", 1, reached / plan.width)
        yield found(f"{name}, the difference afterwards", new - old, gap)
        yield found(f"{name}, gain while logging", worth - usual, plan.gain)
        epsilons = np.array([0.01, 0.05, 0.1, 0.2, 0.4, 0.7, 1.0])
        values = [
            world.value(gym_ope.as_policy(policies["old"], epsilon=e), 10_000) for e in epsilons
        ]
        greedy = gym_ope.as_policy(
            policies["old"], epsilon=np.interp(-worth, -np.array(values), epsilons)
        )
        yield row(
            f"{name}, epsilon-greedy's width with twice the episodes, over the plan's",
            1,
            after(greedy, 2 * plan.episodes)[0] / reached,
        )
        yield row(f"{name}, episodes", 0, plan.episodes)


STUDIES = {
    study.__name__: study
    for study in (
        long_run,
        stock,
        queue_tails,
        speed,
        planted,
        simulator,
        exogenous,
        items,
        planning,
    )
}


def trials(name, seeds):
    return [each for seed in seeds for each in STUDIES[name](np.random.default_rng([2, seed]))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--logs", type=int, default=30)
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.logs)
    for name in options.studies:
        started = time.perf_counter()
        tasks = (delayed(trials)(name, seeds[k :: options.jobs]) for k in range(options.jobs))
        table = pd.DataFrame([each for rows in Parallel(options.jobs)(tasks) for each in rows])
        print(f"\n{name}: {options.logs} logs in {time.perf_counter() - started:.0f} s")
        found = table.groupby("of", sort=False).apply(summary)
        found.loc[found["width"].isna(), "covered"] = np.nan
        print(found.to_string(float_format="{:.4g}".format, na_rep=""), flush=True)


if __name__ == "__main__":
    main()
