"""A user's own function or `Model`, with its answers checked."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any

import numpy as np

from gym_ope.batches import Array, Batch, leaves, map_leaves, take
from gym_ope.data import Dataset
from gym_ope.dynamics.model import Generator, Member, Model, Outcome, State, advanced
from gym_ope.learners.encoder import Encoder
from gym_ope.nuisance.log import FittedLog

_CONTRACT = (
    "A model function takes (observations, actions), as a batch or one row, and returns "
    "(next_observations, rewards, terminated). It may leave out terminated, or both."
)
_PROBE_ROWS = 7
_DRAWS = 32
_WIDEST_MEMORY = 32  # columns that value functions read


class FunctionModel(Model):
    """`function(observations, actions)`, which may also name `step` and `rng` parameters.

    It gives the first `n_parts` of an `Outcome`, and zeros for the rest.
    """

    def __init__(self, function: Callable[..., Any], log: FittedLog) -> None:
        self.name = f"the function {getattr(function, '__name__', type(function).__name__)}"
        self._function, self._seed = function, log.seed
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        self._wanted = {"step", "rng"} & set(signature.parameters)
        logged = log.data.observations, log.data.actions, log.data.steps
        probe = take(logged, log.rng("probe").integers(log.data.n_steps, size=probe_size(logged)))
        self._call = calling_convention(
            (self._on_batch, self._on_rows),
            lambda call: leaves(tuple(call(probe, self._same_draws()))),
            f"The model, {self.name},",
            _CONTRACT,
        )
        self.n_parts = len(self._call(probe, self._same_draws()))
        self.is_fitted = self.n_parts == 1
        first, rng = take(logged, slice(256)), self._same_draws()
        is_random = not _same(*(leaves(tuple(self._call(first, rng))) for _ in range(2)))
        self._draws = (_DRAWS if self._call == self._on_batch else _DRAWS // 8) if is_random else 1

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        parts = self._parts((state.observations, actions, state.steps), rng)
        observations, rewards, chances = [*parts, *np.zeros((2, len(actions)))][:3]
        ended = chances if rng is None or self.n_parts < 3 else rng.random(len(actions)) < chances
        return advanced(state, Outcome(observations, rewards, ended))

    def mean_answers(self, state: State, actions: Array, coordinates: Encoder) -> Array:
        """(N, D + n_parts - 1): the change of the encoded state, and then the other parts."""
        repeated = np.arange(len(actions)).repeat(self._draws)
        after, *others = self._parts(take((state.observations, actions, state.steps), repeated))
        answers = np.column_stack([coordinates.encode(after), *others])
        means: Array = answers.reshape(len(actions), self._draws, -1).mean(axis=1)
        means[:, : coordinates.width] -= coordinates.encode(state.observations)
        return means

    def _same_draws(self) -> np.random.Generator:
        return np.random.default_rng([self._seed, *b"function"])

    def _parts(self, question: tuple[Batch, ...], rng: Generator = None) -> list[Any]:
        return _finite(self._call(question, rng or self._same_draws()), self.name, question[2])

    def _on_batch(self, question: tuple[Batch, ...], rng: Generator) -> list[Any]:
        return _shaped(self._ask(question, rng), question[0])

    def _on_rows(self, question: tuple[Batch, ...], rng: Generator) -> list[Any]:
        observations, _, steps = question
        answers = [self._ask(take(question, row), rng) for row in range(len(steps))]
        parts = zip((observations, steps, steps), zip(*answers, strict=True), strict=False)
        stacked = [map_leaves(lambda _, *rows: np.array(rows), like, *part) for like, part in parts]
        return _shaped(stacked, observations)

    def _ask(self, question: tuple[Batch, ...], rng: Generator) -> list[Any]:
        observations, actions, step = question
        extras = {name: {"step": step, "rng": rng}[name] for name in self._wanted}
        answer = self._function(*_copied((observations, actions)), **extras)
        is_ragged = isinstance(answer, list) and np.ndim(answer[0]) > np.ndim(answer[-1])
        return list(answer[:3]) if isinstance(answer, tuple) or is_ragged else [answer]


class OwnModel(Model):
    """A user's subclass of `Model`. It is always given a generator, and copies of the arrays."""

    is_fitted = False

    def __init__(self, model: Model) -> None:
        self._model = model
        self.name = type(model).__name__ if model.name == Model.name else model.name
        self.is_slow, self.is_ensemble = model.is_slow, model.is_ensemble

    def start(self, observations: Batch) -> State:
        return self._checked(self._model.start(_copied(observations)), observations)

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        given = State(*_copied(tuple(state))), actions.copy(), rng or np.random.default_rng(0)
        match self._model.step(*given, member):
            case State() as after, (_, _, _) as outcome:
                parts = _finite(_shaped(list(outcome), state.observations), self.name, state.steps)
            case _:
                raise ValueError(f"{self.name}.step must return a State and an Outcome.")
        if len(leaves(after.memory)) != len(leaves(state.memory)):
            raise ValueError(
                f"{self.name}.step changed the form of its memory. Return one of the same form "
                "from `start`, such as zeros."
            )
        after = self._checked(after._replace(steps=state.steps + 1), parts[0])
        return after, Outcome(parts[0], parts[1].copy(), parts[2] > 0)

    def observe(
        self, state: State, actions: Array, observations: Batch, member: Member = 0
    ) -> State:
        if type(self._model).observe is Model.observe:
            return super().observe(state, actions, observations, member)
        given = State(*_copied(tuple(state))), actions.copy(), _copied(observations)
        return self._checked(self._model.observe(*given, member), observations)

    def replay(self, episodes: Dataset, member: Member = 0) -> State:
        if type(self._model).replay is Model.replay:
            return super().replay(episodes, member)
        return self._checked(self._model.replay(episodes, member), episodes.observations)

    def view(self, state: State) -> State:
        numbers = [x.reshape(len(x), -1) for x in leaves(state.memory) if x.dtype.kind in "biuf"]
        if not numbers:
            return state
        return state.with_covariates(np.hstack(numbers, dtype=float)[:, :_WIDEST_MEMORY])

    def _checked(self, state: State, observations: Batch) -> State:
        count, memory = len(leaves(observations)[0]), map_leaves(np.asarray, state.memory)
        if any(leaf.shape[:1] != (count,) for leaf in leaves(memory)):
            raise ValueError(
                f"The memory of {self.name} has the shapes {[x.shape for x in leaves(memory)]}. "
                f"Give each of its arrays a row for each of the {count} episodes."
            )
        return State(observations, np.zeros(count, np.int64) + state.steps, memory)


def probe_size(batch: Batch) -> int:
    """A number of rows that no other axis of the batch can pass for."""
    lengths = {length for leaf in leaves(batch) for length in leaf.shape[1:]}
    return min(set(range(_PROBE_ROWS, _PROBE_ROWS + len(lengths) + 1)) - lengths)


def calling_convention(
    calls: tuple[Any, Any], probe: Callable[[Any], list[Array]], subject: str, contract: str
) -> Any:
    """Of two ways to call a function, on a batch and row by row, the first if both agree."""
    results, errors = [], []
    for call in calls:
        try:
            results.append((call, probe(call)))
        except Exception as error:  # A function of one kind may fail in any way on the other.
            errors.append(error)
    if not results:
        raise ValueError(
            f"{subject} failed on a batch ({errors[0]!r}) and on one row ({errors[1]!r}). "
            + contract
        ) from errors[0]
    return results[0 if _same(results[0][1], results[-1][1]) else -1][0]


def _copied(batch: Batch) -> Batch:
    """A user's code may update its arguments in place."""
    return map_leaves(lambda leaf: leaf.copy(), batch)


def _shaped(parts: list[Any], observations: Batch) -> list[Any]:
    """The next observations with the shape and type of these, and the other parts as (N,)."""

    def like(template: Array, values: Any) -> Array:
        values = np.asarray(values, np.float64)
        if values.size != template.size or len(values) != len(template):
            raise ValueError(f"next observations have shape {values.shape}, not {template.shape}")
        exact = template.dtype.kind == "f" or not np.isfinite(values).all()
        cast = values if exact else np.rint(values).astype(template.dtype)
        return np.reshape(cast, template.shape)

    count = len(leaves(observations)[0])
    numbers = (np.broadcast_to(np.asarray(part, np.float64).ravel(), count) for part in parts[1:])
    return [map_leaves(like, observations, parts[0]), *numbers]


def _finite(parts: list[Any], name: str, steps: Array) -> list[Any]:
    if not all(np.isfinite(leaf).all() for leaf in leaves(tuple(parts))):
        raise ValueError(
            f"The model, {name}, returned NaN or infinity at step {steps.min()}. "
            "Make it finite wherever the policy may go, for instance by clipping its states."
        )
    return parts


def _same(first: list[Array], second: list[Array]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(np.allclose(one, other, rtol=1e-4, equal_nan=True) for one, other in pairs)
