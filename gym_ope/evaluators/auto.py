"""The default evaluator: the best model that the log offers, checked against that log."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from gym_ope.batches import is_finite_space
from gym_ope.data import Dataset
from gym_ope.data.dataset import PathName
from gym_ope.dynamics.exogenous import moved_by_actions
from gym_ope.dynamics.fitted import FittedModel
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.inputs import InputEncoder
from gym_ope.evaluators.allowances import concluded
from gym_ope.evaluators.base import Evaluator, as_asked
from gym_ope.evaluators.checker import checker_of
from gym_ope.evaluators.rollout import RolloutEstimate
from gym_ope.evaluators.streaming import give_whole_table
from gym_ope.inference import Check
from gym_ope.inference.constants import SURPRISING
from gym_ope.learners.designs import Training
from gym_ope.learners.scikit import is_regressor
from gym_ope.nuisance.columns import entries_named, observation_columns
from gym_ope.nuisance.knowledge import Knowledge, described_actions
from gym_ope.nuisance.log import FittedLog, last_gamma
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.stream import Stream, open_log
from gym_ope.parallel import thrifty_threads, workers
from gym_ope.policies.randomness import seeded_globals

_MOST_EFFORT, _MOST_HISTORY, _MOST_LAGGED = 1000, 100, 1000


@dataclass(frozen=True, kw_only=True)
class Auto(Evaluator[RolloutEstimate]):
    """A model's value plus its bias, `E[sum_t gamma^t w_t (r_t + gamma v_{t+1} - q_t)]`.

    The model is that of `gym_ope.fit`, and so the same for every policy. The weights w start as the
    ratio of state-action frequencies, and trust the model less as far as the log refutes it, up to
    those of weighted `DR`. One-step logs get cross-fitted `DR`. It assumes that the log holds all
    that the behaviour saw. `diagnostics["method"]` says what was used, and `trajectories` holds
    some simulated episodes.

    Args:
        effort: A factor on how long networks train. More helps on physics and on large logs.
        device: Where they run, as torch names it, such as "cuda".
        simulator: An imperfect model function, as `ModelRollout` takes one. Its answers are inputs
            to the fitted model, which keeps as much of them as the log bears out.
        exogenous: Names or positions of observation columns that actions cannot move. Rollouts
            replay their logged paths. A column that fails a test of that claim is modelled.
        history: The model remembers at least so many past observations and actions.
        reward_function: The reward, from batches of `(observations, actions, next_observations)`.
            It is used in place of the learned one, unless the log refutes it.
        termination_function: The same for whether a step ends the episode.
        action_features: A row that describes each action, so that rare ones borrow strength: an
            array, or a DataFrame indexed by the actions' labels.
        learner: A scikit-learn regressor for the dynamics and rewards, or a classifier for
            unknown propensities, or a list of one of each.
        model: What `gym_ope.fit` returned, in place of a new fit. The log may have grown since. If
            its new episodes refute the model, that is fitted again and the verdict says so.
        cache: A folder that keeps the model for other processes. It is as sensitive as the log.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> estimate = Auto().evaluate(data, target, gamma=0.98)
    >>> round(estimate.value), estimate.verdict
    (45, 'reliable')
    """

    effort: float = 1.0
    device: str = "cpu"
    simulator: Callable[..., Any] | None = None
    exogenous: Any = None
    history: int = field(default=0, repr=False)
    reward_function: Callable[..., Any] | None = field(default=None, repr=False)
    termination_function: Callable[..., Any] | None = field(default=None, repr=False)
    action_features: Any = field(default=None, repr=False, compare=False)
    learner: Any = None
    model: FittedModel | None = field(default=None, repr=False)
    cache: PathName | None = field(default=None, repr=False)
    cuts_endless_logs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.effort, Real) or not 0 < self.effort <= _MOST_EFFORT:
            raise ValueError(
                f"effort={self.effort!r} is not a number above 0 and at most {_MOST_EFFORT}. "
                "Give 4 for four times the default's training, or 0.25 for a quarter."
            )
        if self.device != "cpu":
            from gym_ope.learners.network import checked_device

            checked_device(self.device)
        if self.simulator is not None and not callable(self.simulator):
            raise ValueError(
                f"simulator={self.simulator!r:.100} cannot be called. Give a function from "
                "(observations, actions) to (next_observations, rewards, terminated)."
            )
        if not isinstance(self.history, Integral) or not 0 <= self.history <= _MOST_HISTORY:
            raise ValueError(
                f"history={self.history!r} is no number of steps from 0 to {_MOST_HISTORY}. "
                "Leave it out to have the log decide."
            )
        for name, rule in self._told.rules.items():
            if not callable(rule):
                raise ValueError(
                    f"{name}={rule!r:.100} cannot be called. Give a function of "
                    "(observations, actions, next_observations)."
                )
        if self.cache is not None and (
            not isinstance(self.cache, str | PathLike) or Path(self.cache).is_file()
        ):
            raise ValueError(f'cache={self.cache!r:.100} is not a folder. Give one such as "fits".')
        if self.model is not None and not isinstance(self.model, FittedModel):
            raise ValueError(
                f"model={self.model!r:.100} does not come from `gym_ope.fit`. Score your "
                "own with `ModelRollout(model=...)`."
            )
        if self.model is not None and (self._is_informed or self._training != Training()):
            raise ValueError("A model keeps the options of its fit. Give those to `gym_ope.fit`.")
        _ = self._learners

    def prepared(self, log: FittedLog) -> FittedLog:
        if self.model is not None:
            return log if log.knowledge.model is self.model else log.shared(_with_model, self.model)
        if self._is_informed:
            return log if log.knowledge.source is self else log.borrow(Auto._informed, self)
        settings = self._training, self._folder
        is_so = settings == (log.training, log.knowledge.cache)
        return log if is_so else log.shared(_with_settings, *settings)

    def estimate(self, problem: Problem) -> RolloutEstimate:
        if (log := self.prepared(problem.log)) is not problem.log:
            problem = Problem(log, problem.policy)
        checker, checks = checker_of(problem), log.knowledge.checks + models_of(log).checks
        evidence = replace(checker.evidence, checks=checker.evidence.checks + checks)
        estimate = concluded(problem, evidence, RolloutEstimate)
        return replace(estimate, simulate=checker.valuation.trajectories())

    def on_stream(self, stream: Stream, sample: Problem) -> RolloutEstimate:
        if type(self) is Auto:
            give_whole_table(stream, sample)
        return super().on_stream(stream, sample)

    @property
    def _training(self) -> Training:
        return Training(self.effort, str(self.device))

    @property
    def _folder(self) -> Path | None:
        return None if self.cache is None else Path(self.cache).expanduser().absolute()

    @property
    def _is_informed(self) -> bool:
        given = self.simulator, self.exogenous, self.action_features, self.learner
        return bool(self.history or self._told.rules) or any(each is not None for each in given)

    @property
    def _told(self) -> Knowledge:
        """What needs no log to be read."""
        return Knowledge(
            self,
            self.simulator,
            history=int(self.history),
            reward_function=self.reward_function,
            termination_function=self.termination_function,
        )

    def _informed(self, log: FittedLog) -> FittedLog:
        return log.informed(self._training, self._knowledge(log)._replace(cache=self._folder))

    @property
    def _learners(self) -> dict[str, Any]:
        listed = self.learner if isinstance(self.learner, list | tuple) else [self.learner]
        learners = {}
        for learner in listed if self.learner is not None else ():
            from sklearn.base import is_classifier

            if isinstance(learner, type) or not is_regressor(learner):
                raise ValueError(
                    f"learner={learner!r:.100} is not a scikit-learn regressor or classifier. "
                    "Give an instance, such as `RandomForestRegressor()`."
                )
            if (kind := "classifier" if is_classifier(learner) else "regressor") in learners:
                raise ValueError(
                    f"`learner` lists two {kind}s. Give one of each kind, or join them in "
                    "scikit-learn's stacking."
                )
            learners[kind] = learner
        return learners

    def _knowledge(self, log: FittedLog) -> Knowledge:
        data, knowledge = log.data, self._told._replace(**self._learners)
        if knowledge.classifier is not None and (
            log.has_propensities or not is_finite_space(data.action_space)
        ):
            raise ValueError(
                "A classifier as `learner` estimates the propensities of finite actions, and this "
                "log has none to estimate. Give a regressor, for the dynamics and rewards."
            )
        if (
            self.history
            and self.history * (width := log.encoder.width + log.action_basis.width) > _MOST_LAGGED
        ):
            raise ValueError(
                f"history={self.history} would give the model over {_MOST_LAGGED} more inputs. "
                f"Give at most {_MOST_LAGGED // width}."
            )
        if self.action_features is not None:
            knowledge = knowledge._replace(
                action_features=described_actions(data, self.action_features)
            )
        if self.exogenous is None or not len(
            entries := entries_named(data, self.exogenous, "exogenous")
        ):
            return knowledge
        if log.shared(InputEncoder).coordinates.is_reduced:
            raise ValueError(
                "These observations are too wide to replay a part. Leave out `exogenous`."
            )
        statistics = moved_by_actions(log, entries)
        is_moved, columns = statistics > SURPRISING, observation_columns(data)
        finding = (
            f"Actions move {', '.join(columns[entry].name for entry in entries[is_moved])}, which "
            "was therefore modelled and not replayed. Take it out of `exogenous`."
        )
        check = Check(
            "exogenous", float(statistics.max()), 1.0, finding if is_moved.any() else None
        )
        return knowledge._replace(
            exogenous=None if is_moved.all() else entries[~is_moved], checks=(check,)
        )


def _with_settings(log: FittedLog, training: Training, cache: Path | None) -> FittedLog:
    return log.informed(training, Knowledge(cache=cache))


def _with_model(log: FittedLog, model: FittedModel) -> FittedLog:
    return log.informed(model.training, model.knowledge._replace(model=model))


def fit(
    data: Dataset | PathName,
    *,
    seed: int | None = 0,
    n_jobs: int | None = None,
    reward: str | Callable[..., Any] | None = None,
    average: bool = False,
    **options: Any,
) -> FittedModel:
    """The model that `Auto` values policies in: `P(s', r, terminated | s, a, what it remembers)`.

    It depends on the log alone, and is the one with the least error on held-out episodes. It
    assumes that the log holds all that the behaviour saw. `options` are `Auto`'s, such as `cache`
    and `effort`, and the other arguments are as in `evaluate`.

    >>> import gym_ope
    >>> uniform = gym_ope.reference_policy("SparseGrid-v0", "uniform")
    >>> data = gym_ope.collect("SparseGrid-v0", uniform, 500, seed=0)
    >>> model = fit(data)
    >>> model.env().action_space
    Discrete(4)
    >>> Auto(model=model).evaluate(data, uniform).verdict
    'reliable'
    """
    auto = Auto(**options)
    gamma = 1.0 if average else last_gamma(data)
    with workers(n_jobs), thrifty_threads():
        log = open_log(data, gamma, seed, reward, average)
        log = log.sample if isinstance(log, Stream) else as_asked(auto, log, [], average)
        with seeded_globals(log.seed):
            return models_of(auto.prepared(log)).fitted


def evaluate(
    data: Dataset | PathName,
    policy: Any,
    *,
    gamma: float = 1.0,
    seed: int | None = 0,
    n_jobs: int | None = None,
    reward: str | Callable[..., Any] | None = None,
    average: bool = False,
) -> RolloutEstimate:
    """Estimate what `policy` is worth from a log, or its path, with the `Auto` evaluator.

    `reward` scores another outcome: a column, or a function of a DataFrame of the rows. `average`
    asks for the long-run reward per step of a task that never ends.
    """
    options = {"gamma": gamma, "seed": seed, "n_jobs": n_jobs, "reward": reward, "average": average}
    return Auto().evaluate(data, policy, **options)  # type: ignore[arg-type]
