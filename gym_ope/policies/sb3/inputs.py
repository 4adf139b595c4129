"""Rebuild what a network saw in training from raw observations: statistics and stacked frames."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize

from gym_ope.batches import Array, Batch, Space
from gym_ope.errors import PolicyError
from gym_ope.extras import private
from gym_ope.policies import validation
from gym_ope.policies.sb3.archive import unloadable

type Shape = tuple[int, ...]
# VecFrameStack joins frames on the first or the last axis; Gymnasium's stack adds a new one.
type FrameAxis = Literal["first", "last", "new"]
# Wrappers that are rebuilt here, or leave the values alone.
UNDERSTOOD = {
    *(VecNormalize, VecFrameStack, vec_env.VecTransposeImage, vec_env.VecExtractDictObs),
    *(vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder),
}


@dataclass(frozen=True)
class Statistics:
    """A frozen copy of VecNormalize's map: clip((x - mean) / scale, -limit, limit)."""

    mean: Array
    scale: Array
    limit: float

    def __call__(self, values: Array) -> Array:
        scaled = (values - self.mean) / self.scale
        return np.asarray(scaled.clip(-self.limit, self.limit), np.float32)


@dataclass(frozen=True)
class ArrayPreprocessing:
    """Builds one array that the network reads: the whole observation, or one key of a Dict."""

    space: Space
    n_frames: int
    statistics: Statistics | None

    @cached_property
    def frame_axes(self) -> dict[Shape, FrameAxis]:
        """The raw shapes from which this input can be built, and how their frames are joined."""
        shape, n = self.space.shape or (), self.n_frames
        # SB3 moves an image's channels to the front, and `obs_to_tensor` does it for us.
        views = [(*shape[1:], shape[0]), shape] if is_image_space(self.space) else [shape]
        if n == 1:
            return dict.fromkeys(views, "last")
        if not isinstance(self.space, spaces.Box) or not shape:
            return {}
        found: dict[Shape, FrameAxis] = {
            (*v[:-1], v[-1] // n): "last" for v in views if v[-1] % n == 0
        }
        if shape[0] % n == 0 and (len(shape) > 2 or shape[0] > n):
            found[(shape[0] // n, *shape[1:])] = "first"
        if shape[0] == n and len(shape) > 1:
            found[shape[1:]] = "new"
        return found

    def accepts(self, raw: Space) -> bool:
        if isinstance(self.space, spaces.Box):
            return isinstance(raw, spaces.Box | spaces.MultiBinary) and raw.shape in self.frame_axes
        return validation.same_layout(self.space, raw)

    def build(
        self, raw: Array, starts: Array | None, earlier: Array | None
    ) -> tuple[Array, Array | None]:
        """The network's input, and the frames to keep for the next step."""
        frame_axis = self.frame_axes.get(raw.shape[1:])
        if frame_axis is None:
            raise PolicyError(
                f"The network reads {self.space} from {self.n_frames} frame(s), which an "
                f"observation of shape {raw.shape[1:]} does not fit. Pass the env's raw "
                "observations, and set frame_stack as in training."
            )
        if raw.dtype.kind == "f":
            validation.refuse_rows(
                np.isnan(raw),
                lambda _: "The observation holds NaN. Fill it in, or drop the episode.",
            )
        # The statistics' shape tells whether VecNormalize lay beneath the stack or above it.
        pending, kept = self.statistics, None
        if pending is not None and pending.mean.shape == raw.shape[1:]:
            raw, pending = pending(raw), None
        if self.n_frames > 1:
            raw, kept = self._stack(raw, starts, earlier, frame_axis)
        if pending is not None and pending.mean.shape != raw.shape[1:]:
            raise PolicyError(
                f"The VecNormalize statistics have the shape {pending.mean.shape}, but the "
                f"observations have {raw.shape[1:]}. Pass the statistics saved with this model."
            )
        # torch wants a writable array, and `obs_to_tensor` does not copy images.
        return (raw.copy() if pending is None else pending(raw)), kept

    def _stack(
        self, frame: Array, starts: Array | None, earlier: Array | None, frame_axis: FrameAxis
    ) -> tuple[Array, Array]:
        frames = np.empty((len(frame), self.n_frames, *frame.shape[1:]), frame.dtype)
        if earlier is not None:
            frames[:, :-1] = earlier
        frames[starts, :-1] = frame[starts, None] if frame_axis == "new" else 0
        frames[:, -1] = frame
        if frame_axis == "new":
            return frames, frames[:, 1:]
        axis = 1 if frame_axis == "first" else -1
        return np.concatenate(list(frames.swapaxes(0, 1)), axis=axis), frames[:, 1:]


class Preprocessing:
    """Builds every array that a model's network reads, by Dict key or under None."""

    def __init__(
        self, model: Any, vec_normalize: Any, frame_stack: int | None, wrapped: bool
    ) -> None:
        self.n_frames = _frame_count(model, frame_stack)
        statistics = _statistics(model, vec_normalize)
        self.normalised = bool(statistics)
        rebuilt = (VecNormalize,) * self.normalised + (VecFrameStack,) * (self.n_frames > 1)
        _refuse_custom_wrappers(model, wrapped, rebuilt)
        self.parts = {
            key: ArrayPreprocessing(space, self.n_frames, statistics.pop(key, None))
            for key, space in by_key(model.observation_space).items()
        }
        if statistics:
            raise PolicyError(
                f"The VecNormalize statistics are not for {model.observation_space}. "
                "Pass the statistics saved with this model."
            )

    def use(self, statistics: dict[Any, Statistics]) -> None:
        self.parts = {k: replace(p, statistics=statistics.get(k)) for k, p in self.parts.items()}

    def accepts(self, space: Space) -> bool:
        raw = by_key(space)
        same_keys = raw.keys() == self.parts.keys()
        return same_keys and all(part.accepts(raw[key]) for key, part in self.parts.items())

    def build(
        self, observations: Batch, starts: Array | None, earlier: Batch
    ) -> tuple[Batch, Batch]:
        if isinstance(observations, np.ndarray) and None in self.parts:
            return self.parts[None].build(observations, starts, earlier)
        if not isinstance(observations, dict) or observations.keys() != self.parts.keys():
            expected = "one array" if None in self.parts else f"the keys {list(self.parts)}"
            raise PolicyError(f"The observations do not fit the network. Give it {expected}.")
        built, kept = {}, {}
        for key, part in self.parts.items():
            before = None if earlier is None else earlier[key]
            built[key], kept[key] = part.build(observations[key], starts, before)
        return built, kept if self.n_frames > 1 else None


def by_key(value: Any) -> dict[Any, Any]:
    return dict(value.items()) if isinstance(value, dict | spaces.Dict) else {None: value}


def custom_wrappers(model: Any) -> list[VecEnvWrapper]:
    """The wrappers of the model's own env whose effect on observations is not known."""
    found, seen = [], set()
    for layer in _wrappers(model):
        kind = type(layer)
        is_again = kind in (VecNormalize, VecFrameStack) and kind in seen
        if is_again or not (kind in UNDERSTOOD or kind.__module__.startswith("gym_ope.")):
            found.append(layer)
        seen.add(kind)
    return found


def options_under(layers: list[Any], model: Any) -> dict[str, Any]:
    """`as_policy`'s options for a model whose observations have come through these wrappers."""
    if not isinstance(model, BaseAlgorithm):
        return {}
    return {
        "vec_normalize": False if any(isinstance(x, VecNormalize) for x in layers) else None,
        "frame_stack": 1 if any(isinstance(x, VecFrameStack) for x in layers) else None,
        "wrapped": set(map(type, custom_wrappers(model))) <= set(map(type, layers)),
    }


def frozen_statistics(source: VecNormalize) -> dict[Any, Statistics]:
    return {
        key: Statistics(rms.mean.copy(), np.sqrt(rms.var + source.epsilon), source.clip_obs)
        for key, rms in by_key(source.obs_rms).items()
    }


def _wrappers(model: Any) -> Iterator[VecEnvWrapper]:
    env = getattr(model, "env", None)
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv


def _own(model: Any, kind: type) -> Any:
    return next((layer for layer in _wrappers(model) if isinstance(layer, kind)), None)


def _refuse_custom_wrappers(model: Any, wrapped: bool, rebuilt: tuple[type, ...]) -> None:
    """A log holds what lies beneath the `rebuilt` wrappers, so nothing unknown may lie above."""
    if not (custom := custom_wrappers(model)):
        return
    name, layers = type(custom[0]).__name__, list(_wrappers(model))
    problem = f"The model reads its env through {name}, which may change the observations."
    if any(isinstance(layer, rebuilt) for layer in layers[layers.index(custom[0]) :]):
        raise PolicyError(
            f"{problem} No log holds that change, as it comes after normalising or stacking. "
            "Pass a function that prepares a raw observation and calls model.predict. If the "
            "wrapper changes none, pass model.policy, with vec_normalize and frame_stack."
        )
    if not wrapped:
        raise PolicyError(
            f"{problem} If it does not, or if the log or env has it too, pass wrapped=True. "
            "Otherwise pass a function that makes the change and calls model.predict."
        )


def _frame_count(model: Any, frame_stack: int | None) -> int:
    if frame_stack is None:
        wrapper = _own(model, VecFrameStack)
        return 1 if wrapper is None else int(wrapper.stacked_obs.n_stack)
    if not isinstance(frame_stack, int | np.integer) or frame_stack < 1:
        raise PolicyError(f"frame_stack={frame_stack} is not a count. Give 1 for no stacking.")
    return int(frame_stack)


def _statistics(model: Any, given: Any) -> dict[Any, Statistics]:
    source = _unpickle(Path(given)) if isinstance(given, str | PathLike) else given
    if source is None:
        source = _own(model, VecNormalize)
    elif source is not False and type(source) is not VecNormalize:
        raise PolicyError(
            f"vec_normalize holds a {type(source).__name__}. Give a VecNormalize, the file that "
            "its save method wrote, or False."
        )
    if source is None and _shows_normalisation(model):
        raise PolicyError(
            "The model was trained under VecNormalize, whose statistics are not saved with it. "
            'Pass as_policy(model, vec_normalize="vecnormalize.pkl"), or vec_normalize=False if '
            "the observations need no normalising."
        )
    if source is None or source is False or not source.norm_obs:
        return {}
    moments = by_key(source.obs_rms).values()
    if any(_is_fresh(rms, source.num_envs, model, given is None) for rms in moments):
        raise PolicyError(
            "The VecNormalize has seen too few observations to be the one that the model was "
            "trained under. Restore that one with VecNormalize.load, or pass it or its file as "
            "vec_normalize."
        )
    return frozen_statistics(source)


def _is_fresh(rms: Any, n_envs: int, model: Any, is_attached: bool) -> bool:
    """Whether these moments cannot have come from the model's training."""
    n_steps = getattr(model, "num_timesteps", 0)
    if n_steps and is_attached:
        # `load` and `set_env` forget the last observation. A model that has one trained here.
        return private(model, "_last_obs") is None and bool(rms.count < n_steps / 2)
    is_untouched = not rms.mean.any() and (rms.var == 1).all()
    return bool(n_steps and (is_untouched or 1 <= rms.count < min(n_envs + 1, n_steps)))


def _shows_normalisation(model: Any) -> bool:
    """A model saves its last observation both as the env gave it and as the network saw it."""
    if not isinstance(model, BaseAlgorithm) or private(model, "_last_original_obs") is None:
        return False
    if not isinstance(model, OffPolicyAlgorithm):
        return True  # Only off-policy algorithms keep the first without VecNormalize.
    raws, shown = (by_key(private(model, name)) for name in ("_last_original_obs", "_last_obs"))
    return any(
        _looks_normalised(raws[key], shown[key], space)
        for key, space in by_key(model.observation_space).items()
        if isinstance(space, spaces.Box) and shown.get(key) is not None
    )


def _looks_normalised(raw: Array, shown: Array, space: spaces.Box) -> bool:
    if raw.dtype != shown.dtype or raw.shape != shown.shape:
        return True
    outside = [((each < space.low) | (each > space.high)).any() for each in (raw, shown)]
    return bool(outside[1] and not outside[0])


def _unpickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return pickle.load(file)
    except ImportError as error:
        raise unloadable(path, error) from error
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise PolicyError(
            f"Cannot read VecNormalize statistics from {path}: {error}. Give the file that "
            "VecNormalize.save wrote."
        ) from error
