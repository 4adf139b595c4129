"""Operations problems that simulate many episodes at once, so that their values are known."""

import numpy as np
from gymnasium import spaces
from scipy.special import expit, softmax

import gym_ope
from gym_ope.policies import Context, decide


def box(size):
    return spaces.Box(-np.inf, np.inf, (size,), np.float64)


class World:
    """`start` and `step` take and give batches of states, whose first columns are observed."""

    def policy(self, rule, **options):
        return gym_ope.as_policy(rule, self.action_space, batched=True, **options)

    def observe(self, states):
        return states[:, : self.observation_space.shape[0]]

    def play(self, policy, count, rng, horizon=None):
        states, memory, actions = self.start(count, rng), None, None
        for step in range(horizon or self.horizon):
            seen = self.observe(states)
            context = Context(seen, np.full(count, step), None, memory, actions)
            distribution, memory = decide(policy, context)
            actions = distribution.sample(rng)
            states, rewards, infos = self.step(states, actions, rng)
            yield seen, actions, rewards, self.observe(states), distribution, infos

    def log(self, policy, count, rng, horizon=None):
        steps, horizon = list(self.play(policy, count, rng, horizon)), horizon or self.horizon
        seen, actions, rewards, later = (np.concatenate([s[k] for s in steps]) for k in range(4))
        tables = [getattr(step[4], "probabilities", None) for step in steps]
        is_listed = tables[0] is not None and tables[0].shape[1] < 100
        return gym_ope.Dataset.from_arrays(
            episode=np.tile(np.arange(count), horizon),
            observations=seen,
            actions=actions,
            rewards=rewards,
            next_observations=later,
            terminated=np.zeros(len(rewards), bool),
            truncated=np.arange(len(rewards)) >= len(rewards) - count,
            log_propensities=np.concatenate([step[4].log_prob(step[1]) for step in steps]),
            behaviour_probabilities=np.concatenate(tables) if is_listed else None,
            observation_space=self.observation_space,
            action_space=self.action_space,
            horizon=horizon,
            infos={key: np.concatenate([s[5][key] for s in steps]) for key in steps[0][5]},
        )

    def outcomes(self, policy, count=100_000, horizon=None):
        """The first observations, and each episode's total of the reward and of each info."""
        totals, first = {}, None
        for seen, _, rewards, _, _, infos in self.play(
            policy, count, np.random.default_rng(0), horizon
        ):
            first = seen if first is None else first
            for name, values in {"reward": rewards, **infos}.items():
                totals[name] = totals.get(name, 0) + values
        return first, totals

    def value(self, policy, count=100_000, horizon=None):
        return self.outcomes(policy, count, horizon)[1]["reward"].mean()


class Queue(World):
    """Admit or refuse each arrival, which pays by its class. Waiting costs."""

    observation_space, action_space, horizon = spaces.MultiDiscrete([21, 3]), spaces.Discrete(2), 30

    def __init__(self, service=0.6):
        self.service = service

    def start(self, count, rng):
        return np.column_stack([np.zeros(count, int), rng.integers(3, size=count)])

    def step(self, states, actions, rng):
        admitted = actions * (states[:, 0] < 20)
        waiting = states[:, 0] + admitted
        rewards = admitted * np.array([1.0, 3.0, 8.0])[states[:, 1]] - 0.2 * waiting
        left = np.maximum(waiting - (rng.random(len(states)) < self.service), 0)
        return np.column_stack([left, rng.integers(3, size=len(states))]), rewards, {}

    def admit(self, limits, **options):
        return self.policy(lambda seen: 1 * (seen[:, 0] < np.array(limits)[seen[:, 1]]), **options)


class Battery(World):
    """Hourly arbitrage. The price has a daily shape, lasting noise and spikes.

    With a `tide`, it also swings by that much every five hours, at a phase that is hidden.
    """

    observation_space, horizon = box(4), 48
    action_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, tide=0.0):
        self.tide = tide

    def start(self, count, rng):
        charge, noise = rng.uniform(0.2, 0.8, count), rng.normal(0, 8, count)
        return self._states(charge, np.zeros(count), noise, rng.uniform(0, 2 * np.pi, count))

    def step(self, states, actions, rng):
        charge, price, _, _, hour, noise, phase = states.T
        bought = np.clip(charge + 0.25 * actions[:, 0], 0, 1) - charge
        rewards = -price * np.where(bought > 0, bought / 0.95, bought * 0.95) - 2 * abs(bought)
        spikes = rng.exponential(60, len(price)) * (rng.random(len(price)) < 0.02)
        noise = 0.8 * noise + rng.normal(0, 4, len(price)) + spikes
        return self._states(charge + bought, hour + 1, noise, phase), rewards, {}

    def _states(self, charge, hour, noise, phase):
        angle = 2 * np.pi * (hour % 24) / 24
        price = 50 + 20 * np.sin(angle) + self.tide * np.sin(phase + 2 * np.pi * hour / 5) + noise
        return np.column_stack([charge, price, np.sin(angle), np.cos(angle), hour, noise, phase])

    def timer(self, power, **options):
        return self.policy(lambda seen: -power * seen[:, 2:3], **options)

    def threshold(self, low, high):
        return self.policy(lambda seen: 1.0 * (seen[:, 1:2] < low) - (seen[:, 1:2] > high))


class Inventory(World):
    """A year of weekly orders that arrive a week later. Observed: stock, order, season, size."""

    observation_space, action_space, horizon = box(5), spaces.Discrete(8), 52

    def __init__(self, demand=1.0):
        self.demand = demand

    def start(self, count, rng):
        stock, size = rng.integers(10, 40, count), rng.uniform(0.7, 1.3, count)
        return np.column_stack([stock, np.full(count, 12.0), 0 * size, 0 * size + 1, size])

    def step(self, states, actions, rng):
        stock, arriving, sine, cosine, size = states.T
        order, wanted = 4.0 * actions, rng.poisson(self.demand * size * (12 + 7 * sine).clip(0))
        sold = np.minimum(stock + arriving, wanted)
        left, lost = stock + arriving - sold, wanted - sold
        costs = 2 * order + 0.3 * left + 6 * (order > 0) + 2 * lost
        angle = np.arctan2(sine, cosine) + 2 * np.pi / 52
        infos = {
            "revenue": 5 * sold,
            "cost": costs,
            "lost": lost,
            "held": left,
            "orders": 1.0 * (order > 0),
        }
        later = np.column_stack([left, order, np.sin(angle), np.cos(angle), size])
        return later, 5 * sold - costs, infos

    def base_stock(self, level, season=0.0, jitter=0.0):
        """Order up to a level. With `jitter`, about that many units more or less."""

        def rule(seen):
            wanted = seen[:, 4] * (level + season * seen[:, 2]) - seen[:, 0] - seen[:, 1]
            misses = (4 * np.arange(8) - wanted.clip(0, 28)[:, None]) ** 2
            return softmax(-misses / (2 * jitter**2), axis=1) if jitter else misses.argmin(axis=1)

        return self.policy(rule)


class Pendulum(World):
    """Keep a pendulum near a set angle. Observed: the angle and its rate."""

    observation_space, horizon = box(2), 30
    action_space = spaces.Box(-2, 2, (1,), np.float64)

    def __init__(self, gravity=6.0):
        self.gravity = gravity

    def start(self, count, rng):
        return rng.normal(0, 0.5, (count, 2))

    def step(self, states, actions, rng):
        angle, rate = states.T
        rate = rate + 0.15 * (
            3 * actions[:, 0] - self.gravity * np.sin(angle) - 0.3 * rate * abs(rate)
        )
        angle = angle + 0.15 * rate
        rewards = np.exp(-4 * (angle - 1) ** 2) - 0.05 * actions[:, 0] ** 2
        return np.column_stack([angle, rate]), rewards, {}

    def push(self, force, **options):
        return self.policy(lambda seen: np.clip(force - 0.5 * seen[:, 1:], -2, 2), **options)


class Offers(World):
    """Six offers a customer, of which one helps only those with a high score and an odd region.

    The others than the first two annoy. Observed: a score, tenure, region and noise.
    """

    observation_space, action_space = box(4), spaces.Discrete(6)

    def __init__(self, horizon=4, cost=0.0):
        self.horizon, self.cost = horizon, cost

    def start(self, count, rng):
        columns = rng.normal(size=(count, 4))
        columns[:, 2] = columns[:, 2] > 0
        return columns

    @staticmethod
    def responds(seen):
        return (seen[:, 0] > 0.5) & (seen[:, 2] == 1)

    def step(self, states, actions, rng):
        effects = (actions == 1) * (2 * self.responds(states) - self.cost) - 0.5 * (actions > 1)
        rewards = states[:, 1] / 2 + effects + rng.normal(size=len(states))
        noise = 0.6 * rng.normal(size=states.shape) * [1, 1, 0, 1]
        return states * [0.8, 0.8, 1, 0.8] + noise, rewards, {}

    def always(self, offer, **options):
        return self.policy(lambda seen: np.full(len(seen), offer), **options)


class Catalogue(World):
    """One of 1,000 items is shown, and clicked as its four features suit the user's taste."""

    observation_space, action_space, horizon = box(4), spaces.Discrete(1000), 1
    features = np.random.default_rng(5).normal(size=(1000, 4))
    quirks = np.random.default_rng(6).normal(0, 0.2, 1000)

    def start(self, count, rng):
        return rng.normal(size=(count, 4))

    def step(self, states, actions, rng):
        own = self.features[actions]
        appeal = 0.3 * (states * own).sum(axis=1) + 0.3 * own[:, 0] + self.quirks[actions] - 1.5
        return states, 1.0 * (rng.random(len(states)) < expit(appeal)), {}

    def ranker(self, **options):
        """The item nearest a user's taste."""
        lengths = (self.features**2).sum(axis=1)
        return self.policy(
            lambda seen: (2 * seen @ self.features.T - lengths).argmax(axis=1), **options
        )
