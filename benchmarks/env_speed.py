"""Speed of the envs beside their baselines, and the HIV integrator's error.

Run `python benchmarks/env_speed.py`. Rates are steps per CPU second, the best of three passes.
"""

import time
from functools import partial

import gymnasium as gym
import numba
import numpy as np
from scipy.integrate import ode, solve_ivp

from gym_ope.envs.hiv import NOMINAL_PATIENT

WIDTH = 1024
EFFICACIES = [(0.0, 0.0), (0.7, 0.0), (0.0, 0.3), (0.7, 0.3)]
CONSTANTS = np.array([[*NOMINAL_PATIENT.values(), *drugs] for drugs in EFFICACIES])
UNHEALTHY = (163573.0, 5.0, 11945.0, 46.0, 63919.0, 24.0)
HIV_STARTS = {
    "unhealthy state": UNHEALTHY,
    "healthy state": (967839.0, 621.0, 76.0, 6.0, 415.0, 353108.0),
    "early infection": (1e6, 3198.0, 1e-4, 1e-4, 1.0, 10.0),
}


@numba.njit
def hiv_rates(_, y, p):
    """The baseline's right-hand side, written apart from the env's."""
    rates = np.empty(6)
    infected = y[2] + y[3]
    cd4, macrophages = (1 - p[20]) * p[4] * y[0], (1 - p[6] * p[20]) * p[5] * y[1]
    rates[0] = p[0] - p[2] * y[0] - cd4 * y[4]
    rates[1] = p[1] - p[3] * y[1] - macrophages * y[4]
    rates[2] = cd4 * y[4] - (p[7] + p[8] * y[5]) * y[2]
    rates[3] = macrophages * y[4] - (p[7] + p[9] * y[5]) * y[3]
    clearance = p[11] + p[12] * cd4 + p[13] * macrophages
    rates[4] = (1 - p[21]) * p[10] * p[7] * infected - clearance * y[4]
    response = p[15] * infected / (infected + p[16]) - p[17] * infected / (infected + p[18])
    rates[5] = p[14] + y[5] * (response - p[19])
    return rates


def rate(run, actions):
    seconds = []
    for _ in range(3):
        start = time.process_time()
        run(actions)
        seconds.append(time.process_time() - start)
    return actions.size / min(seconds)


def run_vode(actions):
    solver = ode(hiv_rates).set_integrator("vode", method="bdf", nsteps=10_000)
    for episode in actions.reshape(-1, 200):
        state = UNHEALTHY
        for action in episode:
            state = solver.set_initial_value(state).set_f_params(CONSTANTS[action]).integrate(5.0)


def run_single(env, actions):
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


def run_vector(envs, actions):
    for row in actions:
        envs.step(row)


def single_rate(env_id, steps):
    env = gym.make(env_id)
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(env.action_space.n, size=steps)
    return rate(partial(run_single, env), actions)


def vector_rate(env_id, mode, steps):
    envs = gym.make_vec(env_id, WIDTH, vectorization_mode=mode)
    envs.reset(seed=0)
    actions = np.random.default_rng(0).integers(envs.single_action_space.n, size=(steps, WIDTH))
    return rate(partial(run_vector, envs), actions)


def hiv_error(observations, actions):
    """The worst relative error of any variable after one step, against Radau."""
    ours = 10 ** gym.make("HIV-v0").unwrapped.transition(observations, actions)[0]
    exact = [
        solve_ivp(hiv_rates, (0, 5), state, "Radau", args=(p,), rtol=1e-9, atol=1e-30).y[:, -1]
        for state, p in zip(10**observations, CONSTANTS[actions], strict=True)
    ]
    return np.abs(ours / exact - 1).max()


def hiv_regions():
    rng, env = np.random.default_rng(0), gym.make("HIV-v0").unwrapped
    plans = {name: (start, rng.integers(4, size=30)) for name, start in HIV_STARTS.items()}
    plans["viral spike after 100 treated steps"] = (UNHEALTHY, np.repeat([3, 0], [100, 10]))
    for name, (start, actions) in plans.items():
        path = [np.log10([start])]
        for action in actions[:-1]:
            path.append(env.transition(path[-1], [action])[0])
        yield name, np.vstack(path), actions
    scattered = rng.uniform((4, 0, -6, -6, -5, 1), (6, 3.5, 5.5, 3.5, 6.3, 5.7), (100, 6))
    yield "100 scattered states", scattered, rng.integers(4, size=100)


def main():
    print(f"| Env | Single | SyncVectorEnv of {WIDTH} | Native vector of {WIDTH} | Ratio |")
    print("|---|---|---|---|---|")
    for env_id in ("SparseGrid-v0", "DenseGrid-v0", "Sepsis-v0", "Cancer-v0", "Navigation-v0"):
        single = single_rate(env_id, 50_000)
        sync, native = vector_rate(env_id, "sync", 50), vector_rate(env_id, None, 2000)
        print(
            f"| `{env_id}` | {single:,.0f} | {sync:,.0f} | {native:,.0f} | {native / sync:.0f}x |"
        )

    vode = rate(run_vode, np.random.default_rng(0).integers(4, size=1000))
    print("\n| HIV | Steps per second | Ratio |\n|---|---|---|")
    for name, speed in {
        "VODE (BDF), compiled right-hand side": vode,
        "Single": single_rate("HIV-v0", 20_000),
        f"Native vector of {WIDTH}": vector_rate("HIV-v0", None, 200),
    }.items():
        print(f"| {name} | {speed:,.0f} | {speed / vode:.0f}x |")

    print("\n| HIV steps from | Worst one-step relative error |\n|---|---|")
    for name, observations, actions in hiv_regions():
        print(f"| {name} | {hiv_error(observations, actions):.1e} |")


if __name__ == "__main__":
    main()
