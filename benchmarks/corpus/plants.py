"""Plants that other people built, a rig, and the medical envs with a part of their state hidden."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, MultiDiscrete
from gymnasium.wrappers import TransformObservation

from benchmarks.corpus.system import System


def system(name, make, horizon, rule, settings, n_loggers, *rest) -> System:
    targets = [partial(rule, *each) for each in settings]
    return System(name, make, horizon, targets[:n_loggers], targets, *rest)


class Turbine(gym.Env):
    """Siemens's Industrial Benchmark: late costs, hidden wear, and noise that varies."""

    observation_space, action_space = Box(0, np.inf, (5,)), Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        np.float, np.int = float, int  # noqa: NPY001  The package still uses these names.
        from industrial_benchmark_python.IDS import IDS

        self.plant = IDS(70, inital_seed=seed)
        return self._sensed(), {}

    def step(self, action):
        self.plant.step(np.asarray(action, float))
        return self._sensed(), -float(self.plant.state["cost"]) / 100, False, False, {}

    def _sensed(self):
        return self.plant.visibleState()[1:6].astype("f")


def steer(velocity, gain, shift, observations):
    gaps = np.array([velocity, gain, shift]) - observations[:, :3]
    return (gaps / [3, 20, 12]).clip(-1, 1).astype("f")


class GloballySeeded(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)  # noqa: NPY002
        return self.env.reset(seed=seed)


def building():
    """A battery under a real year of load, sun and prices. Its time limit is a termination."""
    from building_energy_storage_simulation import BuildingSimulation, Environment

    options = {"max_timesteps": 96, "randomize_start_time_step": True}
    return GloballySeeded(Environment(BuildingSimulation(), **options))


def charge(on_sun, on_price, observations):
    spare, soon = observations[:, 5] - observations[:, 1], observations[:, 9:13].mean(axis=1)
    rise = (soon - observations[:, 9]) / soon.clip(1e-2)
    return (on_sun * spare / 20 + 10 * on_price * rise).clip(-1, 1).astype("f")[:, None]


def order(shop, upstream, reaction, observations):
    shortfall, is_shop = 60 - observations[:, 2:3] + observations[:, 1:2], np.arange(11) < 2
    return np.where(is_shop, shop + reaction * shortfall, upstream).clip(0, 100)


class Rig(gym.Env):
    """A two-axis stage: noisy positions only, commands that act two steps late, a hidden load."""

    observation_space, action_space = Box(-2, 2, (2,)), MultiDiscrete([5, 5])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        drawn = self.np_random.uniform([0.6, 0.2, -0.7, -0.7], [1.6, 1, 0.7, 0.7])
        (self.mass, self.drag), self.place = drawn[:2], drawn[2:]
        self.speed, self.queue = np.zeros(2), [0, 0]
        return self._sensed(), {}

    def step(self, action):
        self.queue.append(np.asarray(action) - 2.0)
        self.speed = self.speed + 0.1 * (self.queue.pop(0) / self.mass - self.drag * self.speed)
        self.place = self.place + 0.1 * self.speed
        crashed = bool(abs(self.place).max() > 1)
        reward = float(np.exp(-8 * self.place @ self.place) - 10 * crashed)
        return self._sensed(), reward, crashed, False, {}

    def _sensed(self):
        return (self.place + self.np_random.normal(0, 0.01, 2)).astype("f")


def hold(stiffness, damping, observation, history):
    speed = (observation - history[-2].observation) / 0.2 if len(history) > 1 else 0
    return (np.round(-stiffness * observation - damping * speed).clip(-2, 2) + 2).astype(int)


def highway():
    config = {"vehicles_count": 8, "duration": 20, "simulation_frequency": 3}
    return gym.make("highway_env:highway-fast-v0", config=config)


def drive(gap, overtakes, observations):
    left, keep, right, faster, slower = range(5)

    def choice(cars):
        others, lane = cars[1:][cars[1:, 0] > 0, 1:3] * [200, 12], round(cars[0, 2] * 3)

        def room(side, behind=0):
            return min([200, *(x for x, y in others if abs(y - side) < 2.5 and x > behind)])

        if room(0) > gap + 10:
            return faster
        for side, action, exists in ((4, right, lane < 2), (-4, left, lane > 0)):
            if overtakes and exists and room(side, -10) > max(room(0) + 5, 18):
                return action
        return slower if room(0) < gap else keep

    return np.array([choice(cars) for cars in observations])


def popgym(name):
    """Classic control with no velocities."""
    import popgym.envs

    return GloballySeeded(getattr(popgym.envs, name)())


def balance(damping, centring, lean, observation, history):
    speeds = 50 * (observation - history[-1].observation) if len(history) else [0, 0]
    return int(observation[1] + damping * speeds[1] + centring * speeds[0] + lean > 0)


def swing(pumping, stiffness, damping, observation, history):
    (cos, sin), (old_cos, old_sin) = (
        observation,
        history[-1].observation if history else observation,
    )
    speed = 20 * (old_cos * sin - old_sin * cos)
    lacking = 15 * (1 - cos) - speed**2 / 2
    torque = -stiffness * sin - damping * speed if cos > 0.8 else pumping * lacking * np.sign(speed)
    return np.clip([torque], -2, 2).astype("f")


class Tanks(gym.Env):
    """PC-Gym's four tanks. Only the lower two are measured, and the pumps also fill the others."""

    observation_space, action_space = Box(-1, 2, (2,), np.float64), Box(-1, 1, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        from pcgym.model_classes import four_tank

        super().reset(seed=seed)
        self.slopes = four_tank(int_method="casadi")
        self.levels = self.np_random.uniform(0.05, 0.3, 4)
        return self._sensed(), {}

    def step(self, action):
        for _ in range(2):
            slopes = np.array(self.slopes(self.levels, 5 + 5 * action))
            self.levels = np.maximum(self.levels + 5 * slopes, 0)
        return self._sensed(), -np.abs(self.levels[:2] - [0.13, 0.2]).sum(), False, False, {}

    def _sensed(self):
        return self.levels[:2] + self.np_random.normal(0, 0.002, 2)


def pump(direct, crossed, offset, observations):
    gaps = [0.13, 0.2] - observations
    return (offset + direct * gaps + crossed * gaps[:, ::-1]).clip(-1, 1)


class Reactor(gym.Env):
    """PC-Gym's stirred tank, with a slow jacket. Only its temperature is measured."""

    observation_space, action_space = Box(0, 1000, (1,), np.float64), Box(-1, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        from pcgym.model_classes import cstr

        super().reset(seed=seed)
        self.slopes, self.jacket = cstr(int_method="casadi"), 298.0
        self.state = self.np_random.uniform([0.8, 315], [0.95, 328])
        return self._sensed(), {}

    def step(self, action):
        self.jacket += 0.4 * (298 + 4 * action[0] - self.jacket)
        for _ in range(4):
            slopes = self.slopes(self.state, np.array([self.jacket, 350, 1]))
            self.state = self.state + 0.04 * np.array(slopes)
        return self._sensed(), -100 * abs(self.state[0] - 0.89), False, False, {}

    def _sensed(self):
        return self.state[1:] + self.np_random.normal(0, 0.2, 1)


def cool(goal, gain, observations):
    return (gain * (goal - observations)).clip(-1, 1)


def partly_seen(env_id, mixing, **options):
    """Its observation is the env's, times the matrix `mixing`."""
    space = Box(-np.inf, np.inf, (len(mixing[0]),), np.float64)
    return TransformObservation(gym.make(env_id, **options), lambda x: x @ mixing, space)


def treat_above(level, observations):
    return 1 * (observations[:, 0] > level)


def suppress(first, second, observations):
    return 1 * (observations[:, 1] > first) + 2 * (observations[:, 1] > second)


# fmt: off
PLANTS = [
    system("turbine", Turbine, 200, steer, [
        (30, 30, 30), (50, 50, 50), (20, 40, 70), (40, 20, 50),
        (35, 35, 45), (25, 25, 60), (45, 40, 35), (30, 45, 55),
    ], 4, 0.4, 20_000, 60),
    system("building", building, 96, charge, [
        (1, 0), (0.5, 0.3), (0, 0), (0, 1), (1, 0.3), (1, 1), (0.3, 0), (-0.3, 0.2),
    ], 2, 0.4, 20_000, 480),
    system("inventory", partial(gym.make, "gym_invmgmt:GymInvMgmt/MultiEchelon-v0"), 30, order, [
        (10, 3, 0.05), (8, 1, 0.1), (10, 3, 0), (12, 2, 0.05),
        (7, 3, 0), (9, 0.5, 0.15), (11, 5, 0.05), (9, 2, 0.02),
    ], 2, 2.0, 20_000, 60),
    system("rig", Rig, 80, hold, [
        (3, 2), (2, 1.5), (4, 3), (5, 1.5), (6, 0.8),
    ], 1, 0.25, 12_000, 300),
    system("highway", highway, 20, drive, [
        (35, 1), (999, 0), (45, 0), (15, 0), (15, 1),
    ], 1, 0.25, 5_000, 80),
    system("cartpole", partial(popgym, "PositionOnlyCartPoleEasy"), 200, balance, [
        (0.2, 0.03, 0), (0.05, 0, 0), (0.3, 0, 0.05), (0.2, 0, 0.08), (0, 0, 0), (0.1, -0.03, 0),
    ], 2, 0.3),
    system("pendulum", partial(popgym, "PositionOnlyPendulumEasy"), 200, swing, [
        (0.3, 10, 2), (0.1, 6, 1), (0.03, 10, 2), (0.3, 3, 0.2), (1, 10, 2), (0.05, 4, 2),
    ], 2, 0.8),
    system("tanks", Tanks, 100, pump, [
        (0, 5, 0.2), (2, 2, 0), (0, 10, 0), (5, 0, 0.2), (0, 0, 0.3), (3, 8, 0.4), (-2, 5, 0.1),
    ], 2, 0.4),
    system("reactor", Reactor, 80, cool, [
        (323, 0.2), (321, 0.1), (325, 0.1), (324, 0.5), (319, 0.3), (322, 0.6), (327, 0.2),
    ], 2, 0.4),
    system("tumour", partial(
        partly_seen, "Cancer-v0", [[0], [1], [1], [1]], start_variation=0.2, dose_penalty=0.5
    ), 30, treat_above, [(35,), (25,), (0,), (30,), (40,), (45,)], 2, 0.3, 9_000),
    system("hiv", partial(
        partly_seen, "HIV-v0", np.eye(6)[:, [0, 4, 5]], start_variation=0.1
    ), 80, suppress, [(3, 4), (4, 3), (0, 0), (4.5, 4.5), (2.5, 9), (9, 3)], 2, 0.3, 20_000, 20),
]
# fmt: on
