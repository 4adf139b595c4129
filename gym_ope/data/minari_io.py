"""Minari datasets, in and out.

Minari stores T + 1 observations and infos for T steps. Info row t + 1 belongs to action t.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from gym_ope.batches import Array, concatenate, leaf_spaces, leaves, take
from gym_ope.data import header
from gym_ope.data.episodes import Episodes, shows_time_limit
from gym_ope.data.validation import Rows, require_array_space
from gym_ope.errors import LogError
from gym_ope.extras import needs_extra

# Minari has no field for these columns, so they travel as infos.
_INFO_KEYS = {
    "log_propensities": "log_propensity",
    "behaviour_probabilities": "behaviour_probabilities",
    "reference_log_propensities": "reference_log_propensity",
    "masks": "behaviour_mask",
    "clusters": "gym_ope_cluster",
    "times": "gym_ope_time",
    "rewards_known": "gym_ope_reward_known",
}


def _import_minari() -> Any:
    with needs_extra("minari", "A Minari dataset"):
        for module in ("PIL", "h5py"):
            import_module(module)
        return import_module("minari")


def read_minari(
    source: Any, horizon: int | None, named: Mapping[str, str | None], allow_jpeg: bool
) -> Episodes:
    """`named` gives the info keys of `propensities` and `log_propensities`, where the user did."""
    dataset = _open(source)
    if not allow_jpeg:
        _refuse_jpeg(dataset)
    episodes = [episode for episode in dataset.iterate_episodes() if _count_steps(episode)]
    if not episodes:
        raise LogError(f"The Minari dataset {dataset.id} is empty. Add an episode to it.")
    described = _header(dataset)
    if horizon is not None:
        described["horizon"] = horizon
    ids = np.array([episode.id for episode in episodes])
    if len(described["episode_ids"]) == dataset.storage.total_episodes:
        ids = np.array(described["episode_ids"])[ids]
    infos = _step_infos(episodes)
    behaviour = _pop_behaviour(infos, named)
    for key, shape in described["infos"].items():
        if key in infos:
            infos[key] = infos[key].reshape(len(infos[key]), *shape)
    data = header.build(
        described,
        episode=np.repeat(ids, [len(episode.rewards) for episode in episodes]),
        observations=concatenate([take(e.observations, slice(-1)) for e in episodes]),
        next_observations=concatenate([take(e.observations, slice(1, None)) for e in episodes]),
        actions=concatenate([episode.actions for episode in episodes]),
        rewards=np.concatenate([episode.rewards for episode in episodes]),
        terminated=np.concatenate([episode.terminations for episode in episodes]),
        truncated=np.concatenate([episode.truncations for episode in episodes]),
        infos=infos,
        **behaviour,
    )
    is_stated = horizon is not None or header.KEY in dataset.storage.metadata
    if not is_stated and dataset.env_spec is None:
        _require_plain_horizon(data)
    if is_stated or not data.horizon_declared:
        return data
    return replace(data, horizon=_limit_in_agent_steps(data, dataset.env_spec.additional_wrappers))


def _refuse_jpeg(dataset: Any) -> None:
    is_image = import_module("minari.dataset.minari_storage").is_image_space
    parts = (*leaf_spaces(dataset.observation_space), dataset.action_space)
    if dataset.storage.metadata.get("jpeg_encoding", True) and any(map(is_image, parts)):
        raise LogError(
            f"The Minari dataset {dataset.id} holds its images as JPEG, so they are not what the "
            "behaviour saw, and a policy may act otherwise on them. Record it with "
            "jpeg_encoding=False, or give allow_jpeg=True if your policies are not affected."
        )


def _require_plain_horizon(data: Episodes) -> None:
    """With no spec, only truncations at one step, or episodes of one length, show the limit."""
    if not shows_time_limit(data) and (len(data) == 1 or np.ptp(data.lengths)):
        raise LogError(
            "The Minari dataset has no spec of its env, and its episodes do not show the time "
            f"limit. Give it as horizon=...; the longest episode has {data.horizon:,} steps, and "
            "a better policy may last longer."
        )


def _count_steps(episode: Any) -> int:
    n_steps = len(episode.rewards)
    for name in ("observations", "actions", "terminations", "truncations"):
        wanted = n_steps + (name == "observations")
        for column in leaves(getattr(episode, name)):
            if len(column) != wanted and (n_steps or len(column)):
                raise LogError(
                    f"Minari episode {episode.id} has {len(column)} {name} for {n_steps} rewards, "
                    f"not {wanted}. Correct it."
                )
    return n_steps


def _limit_in_agent_steps(data: Episodes, wrappers: Sequence[Any]) -> int:
    """The spec's time limit counts the steps beneath any frame skip."""
    longest = int(data.lengths.max())
    if not wrappers or longest == data.horizon:
        return data.horizon
    if shows_time_limit(data):
        return longest
    skip = 1
    for wrapper in wrappers:
        settings = wrapper.kwargs or {}
        skip *= settings.get("skip", settings.get("num_repeats", 1))
        if not wrapper.entry_point.startswith("gymnasium."):
            raise LogError(
                f"The env's time limit is {data.horizon}, but {wrapper.name} may skip frames. Give "
                f"the limit in the agent's steps: horizon={data.horizon} if it skips none."
            )
    limit = math.ceil(data.horizon / skip)
    return limit if longest <= limit else data.horizon  # the limit then lay above the skip


def _open(source: Any) -> Any:
    minari = _import_minari()
    try:
        dataset = minari.load_dataset(source) if isinstance(source, str) else source
    except FileNotFoundError:
        raise LogError(
            f"There is no local Minari dataset {source!r}. Check the id with `minari list local`, "
            f"or fetch it with `minari download {source}`."
        ) from None
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"Expected a MinariDataset or its id, not {type(source).__name__}.")
    for space in (*leaf_spaces(dataset.observation_space), dataset.action_space):
        require_array_space("observations or actions", space)
    return dataset


def _header(dataset: Any) -> dict[str, Any]:
    """The header that `write_minari` stored, or what any other dataset says of itself."""
    if stored := dataset.storage.metadata.get(header.KEY):
        return header.interpret(stored)
    spec = dataset.env_spec
    return {
        "observation_space": dataset.observation_space,
        "action_space": dataset.action_space,
        "horizon": spec and spec.max_episode_steps,
        "env_id": spec and spec.id,
        "longest_episode": 1,
        "reward_range": None,
        "layout": None,
        "final_observations_known": True,
        "episode_ids": [],
        "infos": {},
    }


def _step_infos(episodes: Sequence[Any]) -> dict[str, Array]:
    """The infos that hold numbers or text of one shape at every step."""
    found = [dict(_flatten(e.infos or {}, len(e.rewards))) for e in episodes]
    infos = {}
    for key, first in found[0].items():
        if all(key in other and other[key].shape[1:] == first.shape[1:] for other in found):
            column = np.concatenate([other[key] for other in found])
            infos[key] = column[:, 0] if column.shape[1:] == (1,) else column
    for key in {"propensity", *_INFO_KEYS.values()} - set(infos):
        if any(key in (episode.infos or {}) for episode in episodes):
            raise LogError(
                f"infos[{key!r}] is not there for every step of every episode. "
                "Read those with it and those without apart, with MinariDataset.filter_episodes."
            )
    return infos


def _flatten(infos: Mapping[str, Any], n_steps: int, prefix: str = "") -> Iterator[Any]:
    for key, values in infos.items():
        if isinstance(values, Mapping):
            yield from _flatten(values, n_steps, f"{prefix}{key}/")
        elif np.ndim(values) and len(values) in (n_steps, n_steps + 1):
            column = np.array(values[-n_steps:].tolist()) if values.dtype == object else values
            column = np.char.decode(column) if column.dtype.kind == "S" else column
            if column.dtype.kind in "biufU":
                yield f"{prefix}{key}", column[-n_steps:]


def _pop_behaviour(infos: dict[str, Array], named: Mapping[str, str | None]) -> dict[str, Array]:
    chosen = {field: key for field, key in named.items() if key is not None}
    for key in chosen.values():
        if key not in infos:
            raise LogError(f"No info {key!r} is there at every step. Choose from {list(infos)}.")
    keys = {field: key for field, key in _INFO_KEYS.items() if key in infos}
    if chosen:
        keys.pop("log_propensities", None)
    elif "log_propensities" not in keys and "propensity" in infos:
        keys["propensities"] = "propensity"
    return {field: infos.pop(key) for field, key in {**keys, **chosen}.items()}


def write_minari(data: Episodes, dataset_id: str, metadata: Mapping[str, Any]) -> Any:
    minari = _import_minari()
    minari.dataset.minari_dataset.parse_dataset_id(dataset_id)  # Minari checks it only after mkdir
    _require_unbroken(data)
    infos = _all_infos(data)
    buffers = [_buffer(minari, data, infos, index) for index in range(len(data))]
    spaces = {"observation_space": data.observation_space, "action_space": data.action_space}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`?\w+`? is (set to )?None", UserWarning)
        dataset = minari.create_dataset_from_buffers(
            dataset_id, buffers, **{**spaces, "jpeg_encoding": False, **metadata}
        )
    shapes = {key: column.shape[1:] for key, column in data.infos.items()}
    described = {**header.describe(data), "episode_ids": data.episode_ids.tolist(), "infos": shapes}
    dataset.storage.update_metadata({header.KEY: described})
    return dataset


def _require_unbroken(data: Episodes) -> None:
    linked = np.ones(data.n_steps, bool)
    for now, after in zip(leaves(data.observations), leaves(data.next_observations), strict=True):
        linked[:-1] &= (after[:-1] == now[1:]).all(axis=tuple(range(1, now.ndim)))
    linked[data.offsets[1:] - 1] = True
    Rows(data.episode_ids, data.offsets, None).require(
        linked,
        lambda _: "the next observation is not the following step's observation",
        "Minari stores only one of the two, so make them agree or use Dataset.save.",
    )


def _all_infos(data: Episodes) -> dict[str, Array]:
    if taken := set(data.infos) & {"propensity", *_INFO_KEYS.values()}:
        raise LogError(
            f"The infos {sorted(taken)} would be read back as other fields. Rename them."
        )
    columns = {key: getattr(data, field) for field, key in _INFO_KEYS.items()}
    return {**data.infos, **{key: value for key, value in columns.items() if value is not None}}


def _buffer(minari: Any, data: Episodes, infos: Mapping[str, Array], index: int) -> Any:
    start, stop = data.offsets[index : index + 2]
    rows = slice(start, stop)
    final = take(data.next_observations, slice(stop - 1, stop))
    truncated = data.truncated[rows].copy()
    truncated[-1] = not data.terminated[stop - 1]  # Minari expects every episode to end
    return minari.data_collector.EpisodeBuffer(
        observations=concatenate([take(data.observations, rows), final]),
        actions=data.actions[rows],
        rewards=data.rewards[rows],
        terminations=data.terminated[rows],
        truncations=truncated,
        infos={key: _padded(column[rows]) for key, column in infos.items()},
    )


def _padded(column: Array) -> Any:
    """Row 0 stands for the reset. Minari's Arrow storage cannot read a 1-D array back."""
    padded = np.concatenate([np.zeros_like(column[:1]), column])
    if padded.dtype.kind == "U":
        return padded.tolist()
    return padded[:, None] if padded.ndim == 1 else padded
