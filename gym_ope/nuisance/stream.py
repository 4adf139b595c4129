"""A stored log that is too large for memory: what is true of all of it, and a sample of it."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.data import Dataset, load
from gym_ope.data.dataset import PathName
from gym_ope.data.pieces import Piece, plan_pieces
from gym_ope.errors import LogError
from gym_ope.inference.returns import ReturnRange, extremes, return_range
from gym_ope.inference.weights import count_lengths, log_censoring
from gym_ope.nuisance.columns import with_reward
from gym_ope.nuisance.log import FittedLog, kept_log
from gym_ope.nuisance.support import never_logged
from gym_ope.parallel import spread
from gym_ope.progress import track


@dataclass(frozen=True)
class LogSummary:
    """What each piece must know of the whole log. It is small enough to send to workers."""

    gamma: float
    seed: int
    n_episodes: int
    returns: ReturnRange
    never_logged: Array | None
    log_censoring: Array  # for each step of the longest episode
    has_propensities: bool

    def log(self, data: Dataset) -> FittedLog:
        log = FittedLog(data, self.gamma, self.seed)
        log.returns = self.returns
        return log


class Stream:
    """Reads every piece once, to learn `whole` and to draw `sample`.

    Each piece gives the sample the same random share of its episodes, so that the sample is
    about as large as a piece, or has `sample_steps` steps.
    """

    def __init__(
        self,
        pieces: list[Piece],
        gamma: float = 1.0,
        seed: int | None = 0,
        sample_steps: int | None = None,
    ) -> None:
        self._pieces = pieces
        seed = int(np.random.default_rng().integers(2**32)) if seed is None else seed
        n_steps = sum(piece.n_steps for piece in pieces)
        share = sample_steps / n_steps if sample_steps else 1 / len(pieces)
        surveys = list(self._run(partial(_survey, gamma, seed, share), "Reading"))
        sample = Dataset.concatenate([each.sample for each in surveys if each.sample is not None])
        self._bounds = np.cumsum([0, *(each.by_length[0].sum() for each in surveys)])
        self.whole = _whole(surveys, FittedLog(sample, gamma, seed), seed)
        self.sample: FittedLog = self.whole.log(sample)

    @property
    def adds_up(self) -> bool:
        """Whether pieces can be weighed apart: no clusters, and dropout by the step alone."""
        log = self.sample
        is_plain = log.clusters is None and log.given.rewards_known is None
        return is_plain and not (log.is_censored and log.censoring.name)

    def each[Result](
        self, function: Callable[[FittedLog], Result], description: str
    ) -> Iterator[tuple[slice, Result]]:
        """The episodes of each piece in turn, with what `function` gives for it in a worker."""
        results = self._run(partial(_on_log, function, self.whole), description)
        return zip(
            map(slice, self._bounds[:-1], self._bounds[1:], strict=True), results, strict=True
        )

    def _run[Result](
        self, function: Callable[[Piece], Result], description: str
    ) -> Iterator[Result]:
        results = spread(function, self._pieces)
        for _, result in zip(track(self._pieces, description), results, strict=True):
            yield result


def open_log(
    data: Dataset | PathName,
    gamma: float,
    seed: int | None,
    reward: Any = None,
    whole: bool = False,
) -> FittedLog | Stream:
    """A path is streamed if it makes several pieces, unless the log is needed `whole`."""
    if not isinstance(data, str | PathLike):
        return scored_log(data, gamma, seed, reward)
    if not Path(data).exists():
        raise LogError(f"Expected a Dataset or a log's path, but {data} does not exist. Check it.")
    pieces = plan_pieces(data)
    if len(pieces) > 1 and reward is None and not whole:
        return Stream(pieces, gamma, seed)
    return scored_log(load(data), gamma, seed, reward)


def scored_log(data: Dataset, gamma: float, seed: int | None, reward: Any) -> FittedLog:
    log = kept_log(data, gamma, seed)
    if isinstance(reward, str):  # A function may answer otherwise next time.
        return log.shared(_rescored, reward)
    return log if reward is None else _rescored(log, reward)


def _rescored(log: FittedLog, reward: Any) -> FittedLog:
    return log.rescored(with_reward(log.given, reward))


class _Survey(NamedTuple):
    sample: Dataset | None
    by_length: Array
    running_rewards: Array
    last_rewards: Array
    returns: Array
    always_terminates: bool
    never_logged: Array | None
    has_propensities: bool


def _survey(gamma: float, seed: int, share: float, piece: Piece) -> _Survey:
    piece.verify()
    log = FittedLog(piece.read(), gamma, seed)
    data = log.data
    rng, last = log.rng(f"sample {piece.number}"), log.last_rows[data.finished]
    count = max(int(share * len(data) + rng.random()), int(piece.number == 0))
    return _Survey(
        replace(log.given, infos={})[rng.permutation(len(data)) < count] if count else None,
        count_lengths(data.lengths, log.unfinished),
        extremes(np.delete(data.rewards, last)),
        extremes(data.rewards[last]),
        log.episode_returns,
        len(log.open_ends) == 0,
        never_logged(log),
        log.has_propensities,
    )


def _whole(surveys: list[_Survey], sample: FittedLog, seed: int) -> LogSummary:
    _, lengths, running, last, returns, terminates, absences, known = zip(*surveys, strict=True)
    by_length = np.zeros((2, max(each.shape[1] for each in lengths)), np.int64)
    for each in lengths:
        by_length[:, : each.shape[1]] += each
    rewards = np.concatenate([*last, *running])
    last_rows, declared = np.arange(sum(map(len, last))), sample.data.reward_range
    bounds = return_range(
        rewards, last_rows, np.concatenate(returns), sample.discounts, declared, all(terminates)
    )
    n_episodes, censoring = int(by_length[0].sum()), log_censoring(by_length)
    return LogSummary(
        sample.gamma, seed, n_episodes, bounds, _in_all(absences), censoring, all(known)
    )


def _in_all(absences: tuple[Any, ...]) -> Array | None:
    if any(absent is None for absent in absences):
        return None
    everywhere: Array = np.all(absences, axis=0)
    return everywhere if everywhere.any() else None


def _on_log[Result](
    function: Callable[[FittedLog], Result], whole: LogSummary, piece: Piece
) -> Result:
    log = whole.log(piece.read())
    log.never_logged = whole.never_logged
    with closing(log):
        return function(log)
