"""A user's own function as the dynamics."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gym_ope.batches import Array, Batch, leaves, map_leaves, take
from gym_ope.dynamics.base import Dynamics, Outcome, Query
from gym_ope.dynamics.transitions import Transitions

_CONTRACT = (
    "A model function takes (observations, actions), as a batch or one row, and returns "
    "(next_observations, rewards, terminated). It may leave out terminated, or both."
)
_PROBE_ROWS = 7
_DRAWS = 32


class FunctionDynamics(Dynamics):
    """`function(observations, actions)`, which may also name `step` and `rng` parameters.

    It is called on batches if that gives what calls on single rows give. What it leaves out is
    taken from `learned(query, next_observations, rng)`.
    """

    def __init__(
        self,
        transitions: Transitions,
        function: Callable[..., Any],
        learned: Callable[[Query, Batch, np.random.Generator | None], tuple[Array, Array]],
    ) -> None:
        super().__init__(transitions)
        self.name = f"the function {getattr(function, '__name__', type(function).__name__)}"
        self._function, self._learned = function, learned
        self._wanted = {"step", "rng"} & set(inspect.signature(function).parameters)
        probe = self._probe()
        self._call = self._calling_convention(probe)
        self.is_fitted = len(self._call(probe, transitions.log.rng("function"))) == 1

    def predict(self, query: Query) -> Outcome:
        return self._outcome(query, None)

    def sample(self, query: Query, rng: np.random.Generator) -> Outcome:
        observations, rewards, chances = self._outcome(query, rng)
        return Outcome(observations, rewards, rng.random(len(chances)) < chances)

    def means(self, query: Query) -> Array:
        """The mean of some draws of what the function itself gives, with the state encoded."""
        count, draws = len(query.steps), self._draws
        successors, *others = self._parts(query.take(np.arange(count).repeat(draws)), None)
        answers = np.column_stack([self.coordinates.encode(successors), *others])
        return np.asarray(answers.reshape(count, draws, -1).mean(axis=1))

    @cached_property
    def _draws(self) -> int:
        log = self.transitions.log
        probe, rng = self.held_out(self.transitions.rows[:256]), log.rng("function")
        if _same(*(leaves(tuple(self._parts(probe, rng))) for _ in range(2))):
            return 1
        return _DRAWS if self._call == self._on_batch else _DRAWS // 8

    def _outcome(self, query: Query, rng: np.random.Generator | None) -> Outcome:
        parts = self._parts(query, rng)
        if len(parts) < 3:
            parts += self._learned(query, parts[0], rng)[len(parts) - 1 :]
        return Outcome(*parts)

    def _parts(self, query: Query, rng: np.random.Generator | None) -> list[Any]:
        parts = self._call(query, rng or self.transitions.log.rng("function"))
        if not all(np.isfinite(leaf).all() for leaf in leaves(tuple(parts))):
            raise ValueError(
                f"The model, {self.name}, returned NaN or infinity at step {query.steps.min()}. "
                "Make it finite wherever the policy may go, for instance by clipping its states."
            )
        return parts

    def _probe(self) -> Query:
        log = self.transitions.log
        size = _PROBE_ROWS
        while any(
            size in leaf.shape[1:] for leaf in leaves((log.data.observations, log.data.actions))
        ):
            size += 1  # so that no other axis can pass for the rows
        return self.held_out(log.rng("probe").integers(log.data.n_steps, size=size))

    def _calling_convention(self, probe: Query) -> Callable[[Query, Any], list[Any]]:
        log, results, errors = self.transitions.log, [], []
        for call in (self._on_batch, self._on_rows):
            try:
                results.append((call, leaves(tuple(call(probe, log.rng("function"))))))
            except Exception as error:  # A function of one kind may fail in any way on the other.
                errors.append(error)
        if not results:
            raise ValueError(
                f"The model, {self.name}, failed on a batch ({errors[0]!r}) and on one row "
                f"({errors[1]!r}). {_CONTRACT}"
            ) from errors[0]
        if len(results) == 2 and not _same(results[0][1], results[1][1]):
            return self._on_rows
        return results[0][0]

    def _on_batch(self, query: Query, rng: np.random.Generator) -> list[Any]:
        return self._shaped(self._ask(query[:3], rng), query)

    def _on_rows(self, query: Query, rng: np.random.Generator) -> list[Any]:
        answers = [self._ask(take(query[:3], row), rng) for row in range(len(query.steps))]
        like = (query.observations, query.steps, query.steps)
        stacked = [
            map_leaves(lambda _, *rows: np.array(rows), template, *part)
            for template, part in zip(like, zip(*answers, strict=True), strict=False)
        ]
        return self._shaped(stacked, query)

    def _ask(self, question: tuple[Batch, Any, Any], rng: Any) -> list[Any]:
        observations, actions, step = question
        extras = {name: {"step": step, "rng": rng}[name] for name in self._wanted}
        # Copies, since a function may update its argument in place.
        given = map_leaves(lambda leaf: leaf.copy(), (observations, actions))
        answer = self._function(*given, **extras)
        is_ragged = isinstance(answer, list) and np.ndim(answer[0]) > np.ndim(answer[-1])
        return list(answer[:3]) if isinstance(answer, tuple) or is_ragged else [answer]

    def _shaped(self, parts: list[Any], query: Query) -> list[Any]:
        def like(template: Array, values: Any) -> Array:
            values = np.asarray(values, np.float64)
            if values.size != template.size or len(values) != len(template):
                raise ValueError(f"next observations have shape {values.shape}")
            exact = template.dtype.kind == "f" or not np.isfinite(values).all()
            cast = values if exact else np.rint(values).astype(template.dtype)
            return np.reshape(cast, template.shape)

        numbers = (
            np.broadcast_to(np.asarray(part, np.float64).ravel(), len(query.steps))
            for part in parts[1:]
        )
        return [map_leaves(like, query.observations, parts[0]), *numbers]


def _same(first: list[Array], second: list[Array]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(np.allclose(one, other, rtol=1e-4, equal_nan=True) for one, other in pairs)
