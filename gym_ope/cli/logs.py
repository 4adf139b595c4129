"""`collect` and `inspect`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import typer

import gym_ope
from gym_ope.cli.command import Printout
from gym_ope.cli.options import Gamma, Jobs, LogOptions, LogPath, PolicyOptions, Source, json_object
from gym_ope.errors import LogError, printable


def collect(
    env_id: Annotated[str, typer.Argument(metavar="ENV", help="An id, or module:id.")],
    policy: Source,
    policy_options: PolicyOptions,
    path: Annotated[Path, typer.Option("--out", "-o", help="The log's directory.")],
    episodes: Annotated[int, typer.Option("--episodes", "-n", min=1, help="How many.")] = 1000,
    append: Annotated[bool, typer.Option("--append", help="Add to the log there.")] = False,
    env_kwargs: Annotated[str, typer.Option(metavar="JSON", help="For gymnasium.make.")] = "{}",
    horizon: Annotated[int | None, typer.Option(min=1, help="A time limit.")] = None,
    info_key: Annotated[list[str] | None, typer.Option(help="An entry of info to keep.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Fixes the episodes.")] = None,
    jobs: Jobs = None,
) -> Printout:
    """Run a policy in an env, and store its episodes as a log."""
    writer = gym_ope.data.LogWriter(path)
    n_parts = len(list(path.glob("*.parquet")))
    if n_parts and not append:
        raise LogError(f"{path} already holds a log. Choose another directory, or add --append.")
    if n_parts and seed is not None:  # The same episodes again would narrow every interval.
        seed = int(np.random.SeedSequence([seed, n_parts]).generate_state(1)[0])
    with closing(gym.make(env_id, **json_object("--env-kwargs", env_kwargs))) as env:
        behaviour = policy_options.for_env(policy, env)
        data = gym_ope.collect(
            env,
            behaviour,
            episodes,
            seed=seed,
            n_jobs=jobs,
            info_keys=info_key or (),
            horizon=horizon,
        )
    (writer.append if append else writer.create)(data)
    return _describe(data, 1.0, path=str(path), policy=behaviour.description)


def inspect(log: LogPath, log_options: LogOptions, gamma: Gamma = 1.0) -> Printout:
    """Check a log, and say what it holds."""
    return _describe(log_options.open(log), gamma, path=str(log))


def _describe(data: gym_ope.Dataset, gamma: float, **known: str) -> Printout:
    from gym_ope.data.header import fingerprint
    from gym_ope.evaluators.base import behaviour_estimate
    from gym_ope.inference.comparison import aligned
    from gym_ope.nuisance import support
    from gym_ope.nuisance.log import FittedLog

    log, logged = FittedLog(data, gamma), data.log_propensities
    logged = np.zeros(0) if logged is None else logged[~np.isnan(logged)]
    estimate, doubt = behaviour_estimate(log), support.disagreement(log)
    columns = () if data.layout is None else (*data.layout.observations, *data.layout.actions)
    fields = {
        **known,
        "env_id": data.env_id,
        "episodes": len(data),
        "unfinished_episodes": np.count_nonzero(~data.finished),
        "share_lost": np.mean(~data.finished),
        "clusters": data.n_clusters,
        "steps": data.n_steps,
        "horizon": data.horizon,
        "episode_lengths": [data.lengths.min(), data.lengths.max()],
        "observation_space": " ".join(str(data.observation_space).split()),
        "action_space": " ".join(str(data.action_space).split()),
        "labels": {column.name: column.labels for column in columns if column.labels},
        "share_filled": dict(data.filled),
        "infos": list(data.infos),
        "steps_with_propensities": len(logged),
        "least_propensity": np.exp(logged.min()) if len(logged) else None,
        "rewards": [data.rewards.min(), data.rewards.max()],
        "gamma": gamma,
        "mean_return": estimate.value,
        "mean_return_interval": list(estimate.interval),
        "fingerprint": fingerprint(data),
        "warning": doubt and doubt.text,
    }
    rows = [(key.replace("_", " "), printable(_words(value))) for key, value in fields.items()]
    return Printout(aligned([row for row in rows if row[1]]), fields)


def _words(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_words(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        is_range = isinstance(value, list) and not any(isinstance(item, str) for item in value)
        return (" to " if is_range else ", ").join(map(_words, value))
    return f"{value:.6g}" if isinstance(value, float) else "" if value is None else str(value)
