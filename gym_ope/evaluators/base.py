"""What every evaluator shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, cast

from gym_ope.data import Dataset
from gym_ope.data.dataset import PathName
from gym_ope.evaluators.checks import Result, checked_as_stated, concluded
from gym_ope.inference import Evidence
from gym_ope.nuisance.log import Log
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.stream import open_log
from gym_ope.policies.randomness import seeded_globals
from gym_ope.threads import thrifty_threads


class Evaluator(ABC, Generic[Result]):
    """Subclass this and write `estimate`; `evaluate` adds the checks that hold for any method."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def evaluate(
        self,
        data: Dataset | PathName,
        policy: Any,
        *,
        gamma: float = 1.0,
        seed: int | None = 0,
        n_jobs: int | None = None,
        reward: str | Callable[..., Any] | None = None,
        average: bool = False,
    ) -> Result:
        """Estimate the expected sum of `gamma**t * r_t` up to the log's horizon under `policy`.

        `policy` is anything that `as_policy` takes. The same seed gives the same result.
        `data` may be the path of a stored log. A large one is then read in pieces, and some
        evaluators use only a sample of it. `n_jobs` joblib workers share out those pieces, or
        `SCOPE`'s repeated splits.

        `reward` scores another outcome: a column, or a function of a DataFrame of the rows.
        `average` asks for the long-run reward per step of a task that never ends.
        """
        from gym_ope.evaluators.answering import evaluate_one

        return evaluate_one(
            self, open_log(data, gamma, seed, n_jobs, reward, average), policy, average
        )

    def prepared(self, log: Log) -> Log:
        """The log with this evaluator's own settings for fitting."""
        return log

    def limits(self, problem: Problem) -> tuple[float, float]:
        """The range of possible returns, for an estimate that states its own uncertainties."""
        return problem.log.returns.possible

    @abstractmethod
    def estimate(self, problem: Problem) -> Result | Evidence:
        """The method's `Evidence`, or an `Estimate` that states its own uncertainties.

        The interval is then widened for actions that the behaviour never takes. An `Estimate` that
        knows better how much of them the target meets sets the diagnostic `untried_action_mass`.
        """


def solve(evaluator: Evaluator[Result], problem: Problem) -> Result:
    """`evaluate` on a problem, which keeps what has been fitted for other evaluators."""
    # The globals are seeded for functions that draw from them.
    with seeded_globals(problem.log.seed), thrifty_threads():
        return finished(evaluator, problem, evaluator.estimate(problem))


def finished(evaluator: Evaluator[Result], problem: Problem, found: Result | Evidence) -> Result:
    """What an evaluator found, as an estimate that has passed the checks and says what it is of."""
    if isinstance(found, Evidence):
        found = cast(Result, concluded(problem, found))
    elif not found.is_concluded:
        found = checked_as_stated(problem, found, evaluator.limits(problem))
    return replace(
        found,
        evaluator=evaluator.name,
        policy=problem.policy.description,
        pessimistic_scores=problem.pessimistic_scores,
        floor=problem.log.returns.floor,
    )
