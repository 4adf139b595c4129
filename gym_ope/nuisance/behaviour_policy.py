"""The fitted behaviour as a policy, the policies made from it, and how well it fits."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar
from zlib import crc32

import numpy as np
from gymnasium import spaces
from scipy.special import ndtr, softmax

from gym_ope.batches import Array, Batch, Space
from gym_ope.data import Dataset
from gym_ope.data.layout import unpack
from gym_ope.errors import LogError, PolicyError
from gym_ope.nuisance.columns import named_layout, named_observations
from gym_ope.nuisance.log import FittedLog, kept_log
from gym_ope.nuisance.states import count_actions, fingerprints, number_actions, numbered_actions
from gym_ope.policies import Categorical, ClippedGaussian, Context, Decision, Distribution, Policy
from gym_ope.policies.batching import require_memory
from gym_ope.policies.distributions import Sampled
from gym_ope.policies.distributions.base import Rowwise

if TYPE_CHECKING:
    import pandas as pd

NUDGE = 0.1  # a share of the probability; five times as many deviations of a Box action
_BINS = np.array([0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1])
_MOST_ROWS = 100_000


@dataclass
class Probe:
    """Notes which fitted behaviours a policy asks, and nudges their answers towards one action,
    or along one dimension of a Box."""

    towards: int | None = None
    asked: list[BehaviourPolicy] = field(default_factory=list)


_PROBE: ContextVar[Probe | None] = ContextVar("probe", default=None)


@contextmanager
def probing(probe: Probe) -> Iterator[Probe]:
    token = _PROBE.set(probe)
    try:
        yield probe
    finally:
        _PROBE.reset(token)


def behaviour_policy(data: Dataset, *, seed: int | None = 0) -> BehaviourPolicy:
    """The policy that made the log, `P(action | observation, step, the past)`, fitted to it.

    The model is the one with the best held-out likelihood, and reads the past only if that helps.
    The interval of any policy that consults it, on this log, includes the error of that fit. It
    assumes that the log holds all that the behaviour saw.

    >>> import gym_ope
    >>> clinician = gym_ope.reference_policy("Sepsis-v0", "clinician", epsilon=0.2)
    >>> usual = behaviour_policy(gym_ope.collect("Sepsis-v0", clinician, 300, seed=0))
    >>> never_seven = usual.modified(lambda rows: rows["action"].replace(7, 6))
    >>> never_seven.description
    'fitted behaviour, modified by <lambda>'
    """
    gamma = getattr(data, "fits", {}).get("settings", (1.0,))[0]
    return kept_log(data, gamma, seed).shared(BehaviourPolicy)


class BehaviourPolicy(Policy):
    """At a logged observation it answers as the model that has not seen that episode."""

    def __init__(self, log: FittedLog) -> None:
        data, self._data = log.data, log.given
        self.action_space, self.observation_space = data.action_space, data.observation_space
        self._filters = (fitted := log.behaviour).filters
        self.uses_memory = self._filters is not None
        if isinstance(self.action_space, spaces.Box):
            assert fitted.means is not None
            name = "ridge regression" + ", given the past" * (fitted.filters is not None)
            self._fit = fitted.means
            self.residuals = data.actions.reshape(data.n_steps, -1) - self._fit.held_out
            self.deviation = np.maximum(self.residuals.std(axis=0), 1e-6)
        else:
            name, logits, classes = fitted.name, fitted.logits, fitted.classes
            if logits is None or classes is None:
                raise LogError(
                    f"The actions of {self.action_space} are too many to fit a policy over. Use "
                    "the policy that made the log, or number the actions that it takes."
                )
            self._fit, numbers = logits, number_actions(data.actions, self.action_space)
            counts = np.bincount(numbers, minlength=count_actions(self.action_space) or 0)
            self._classes = np.zeros(len(counts), np.int64)
            self._classes[numbers] = classes
            self._within = counts / np.bincount(classes)[self._classes]
        self.description = f"fitted behaviour ({name})"
        self.uses_step = not (log.is_one_step or log.is_endless or name == "counts by state")
        self.uses_mask = data.masks is not None and isinstance(self.action_space, spaces.Discrete)
        keys = fingerprints(data.observations) if log.states is None else np.zeros(0, np.uint64)
        keys, rows, counts = np.unique(keys, return_index=True, return_counts=True)
        self._keys, self._rows = keys[counts == 1], rows[counts == 1]

    def is_of(self, data: Dataset) -> bool:
        sums = (crc32(np.ascontiguousarray(each.actions).data) for each in (data, self._data))
        return len(set(sums)) == 1

    def decide(self, context: Context) -> Decision:
        probe = _PROBE.get() or Probe()
        probe.asked[:] = dict.fromkeys([*probe.asked, self])
        traces, space = self._traces(context), self.action_space
        outputs = self._outputs(replace(context, memory=traces))
        memory = None if traces is None else (context.observations, traces)
        if isinstance(space, spaces.Box):
            shift = 5 * NUDGE * self.deviation * (np.arange(outputs.shape[1]) == probe.towards)
            shape = (len(outputs), *space.shape)
            deviations = np.broadcast_to(self.deviation, outputs.shape).reshape(shape)
            means = (outputs + shift).reshape(shape)
            return Decision(ClippedGaussian(means, deviations, space), memory)
        chances = self._chances(outputs, context.masks)
        if probe.towards is not None:
            chances *= 1 - NUDGE
            chances[:, probe.towards] += NUDGE
        return Decision(over_actions(chances, space), memory)

    def modified(self, rule: Callable[..., Any]) -> Policy:
        """Usual care, except as `rule` changes it.

        `rule` takes a DataFrame of observations with the action that usual care would take, in
        the table's own names and labels (and `step`, if it names that parameter). It returns the
        action to take instead, or a dict from some of the action columns to theirs.
        """
        return _Modified(self, self._data, rule)

    def calibration(self) -> pd.DataFrame:
        """How often actions were taken, by the probability that held-out models gave them.

        For Box actions it is how often they fell in central intervals of that probability.
        """
        import pandas as pd

        if isinstance(self.action_space, spaces.Box):
            levels = 2 * ndtr(np.abs(self.residuals / self.deviation)).ravel() - 1
            observed = [np.mean(levels <= level) for level in _BINS[4:-1]]
            return pd.DataFrame({"predicted": _BINS[4:-1], "observed": observed})
        chances, taken = self._logged()
        table = pd.DataFrame({"predicted": chances.ravel(), "observed": taken.ravel()})
        groups = table.groupby(np.searchsorted(_BINS, table["predicted"]).clip(1, len(_BINS) - 1))
        return groups.mean().assign(cases=groups.size()).reset_index(drop=True)

    def overlap(self) -> pd.DataFrame:
        """For each action: its share, quantiles of its probability, and how often that is below
        1%. For each dimension of a Box: the share of its deviation that the state leaves."""
        import pandas as pd

        data, space = self._data, self.action_space
        if isinstance(space, spaces.Box):
            names = [column.name for column in named_layout(data).actions]
            spread = np.maximum(data.actions.reshape(data.n_steps, -1).std(axis=0), 1e-6)
            return pd.DataFrame(
                {"unexplained": self.deviation / spread}, pd.Index(names, name="action")
            )
        chances, taken = self._logged()
        low, median, high = np.quantile(chances, [0.05, 0.5, 0.95], axis=0)
        columns = {"taken": taken.mean(axis=0), "5%": low, "median": median, "95%": high}
        labels = action_labels(data, numbered_actions(np.arange(chances.shape[1]), space))
        columns["below 1%"] = (chances < 0.01).mean(axis=0)
        return pd.DataFrame(columns, pd.Index(labels, name="action"))

    def balance(self) -> pd.DataFrame:
        """How far each column's mean under an action is from its overall one, in deviations,
        before and after weighting by 1 / propensity. For a Box, its correlation with the action.
        """
        import pandas as pd

        data = self._data
        rows = slice(None, None, data.n_steps // _MOST_ROWS + 1)
        frame = pd.get_dummies(pd.DataFrame(named_observations(data, data.observations))[rows])
        columns = frame.to_numpy(float)
        columns = (columns - columns.mean(axis=0)) / np.maximum(columns.std(axis=0), 1e-12)
        if isinstance(self.action_space, spaces.Box):
            parts = data.actions.reshape(data.n_steps, -1)[rows], self.residuals[rows]
            scaled = (x / np.maximum(x.std(axis=0), 1e-6) / len(x) for x in parts)
            gaps = [np.abs(columns.T @ each).max(axis=1) for each in scaled]
        else:
            chances, taken = self._logged()
            gaps = [
                np.abs(columns.T @ weights / np.maximum(weights.sum(axis=0), 1e-12)) @ taken.mean(0)
                for weights in (1.0 * taken, taken / np.maximum(chances, 1e-12))
            ]
        table = pd.DataFrame({"before": gaps[0], "after": gaps[1]}, frame.columns.rename("column"))
        return table.sort_values("before", ascending=False)

    def _logged(self) -> tuple[Array, Array]:
        """At some rows: the held-out probability of each action, and which one was taken."""
        data, count = self._data, len(self._classes)
        rows = np.arange(0, data.n_steps, data.n_steps // _MOST_ROWS + 1)
        masks = data.masks[rows] if data.masks is not None else None
        taken = number_actions(data.actions[rows], self.action_space)[:, None] == np.arange(count)
        return self._chances(self._fit.held_out[rows], masks), taken

    def _chances(self, logits: Array, masks: Array | None) -> Array:
        chances = softmax(logits, axis=1)[:, self._classes] * self._within
        if self.uses_mask and masks is not None:
            chances = (chances + 1e-300) * masks
        return np.asarray(chances / chances.sum(axis=1, keepdims=True))

    def _traces(self, context: Context) -> Array | None:
        if self._filters is None:
            return None
        require_memory(context)
        first = self._filters.first(context.observations)
        if context.memory is None or context.previous_actions is None:
            return first
        before, traces = context.memory
        step = context.steps - 1, before, context.previous_actions, context.observations
        return np.where(context.steps[:, None], self._filters.next(traces, *step), first)

    def _outputs(self, context: Context) -> Array:
        """The model's logits or mean actions: held out where an observation is a logged one."""
        fit = self._fit
        if not len(self._keys) or not len(context):
            return fit.predict(context) if len(context) else fit.held_out[:0]
        keys = fingerprints(context.observations)
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        outputs = fit.held_out[self._rows[places]]
        if (is_new := self._keys[places] != keys).any():
            outputs[is_new] = fit.predict(context.take(is_new))
        return np.asarray(outputs)


def action_labels(data: Dataset, actions: Array) -> list[str]:
    columns = unpack(actions, named_layout(data).actions, data.action_space)
    if len(columns) == 1:
        return [str(label) for label in next(iter(columns.values()))]
    parts = ([f"{name} {label}" for label in labels] for name, labels in columns.items())
    return [", ".join(words) for words in zip(*parts, strict=True)]


class _Modified(Policy):
    def __init__(self, usual: BehaviourPolicy, data: Dataset, rule: Callable[..., Any]) -> None:
        from gym_ope.data.tables.rules import Translator

        self._usual = usual
        self._translator = Translator(data, rule, named_layout(data))
        self.action_space, self.observation_space = usual.action_space, usual.observation_space
        self.uses_step = usual.uses_step or self._translator.uses_step
        self.uses_mask, self.samples_only = (
            usual.uses_mask,
            isinstance(self.action_space, spaces.Box),
        )
        self.uses_memory = usual.uses_memory
        self.description = f"fitted behaviour, modified by {self._translator.__name__}"

    def decide(self, context: Context) -> Decision:
        (usual, memory), space = self._usual.decide(context), self.action_space
        if isinstance(space, spaces.Box):
            inputs = context.observations, context.steps
            return Decision(_Shifted(self._draw, inputs, usual), memory)
        before = (usual.base if isinstance(usual, _Listed) else usual).probabilities  # type: ignore[attr-defined]
        after, rows = np.zeros_like(before), self._translator.rows(context.observations)
        for number in np.flatnonzero(before.any(axis=0)):
            natural = numbered_actions(np.full(len(before), number), space)
            chosen = number_actions(self._changed(rows, context.steps, natural), space)
            after[np.arange(len(after)), chosen] += before[:, number]
        return Decision(over_actions(after, space), memory)

    def _draw(self, inputs: Batch) -> Array:
        (observations, steps), natural = inputs
        space = self.action_space
        assert isinstance(space, spaces.Box)
        changed = self._changed(self._translator.rows(observations), steps, natural)
        return np.asarray(changed.clip(space.low, space.high))

    def _changed(self, rows: pd.DataFrame, steps: Array, natural: Array) -> Array:
        translator = self._translator
        usual = unpack(natural, translator.layout.actions, self.action_space)
        answer = translator.ask(
            rows.assign(**usual), **({"step": steps} if translator.uses_step else {})
        )
        if isinstance(answer, Mapping) or hasattr(answer, "columns"):
            if not usual.keys() & set(answer):
                raise PolicyError(
                    f"The rule returned the keys {list(answer)}. Return the action to take, or a "
                    f"dict with some of the keys {list(usual)}."
                )
            answer = {name: answer[name] if name in answer else usual[name] for name in usual}
        return translator.interpret(answer, len(rows))


@dataclass(frozen=True, eq=False)
class _Shifted(Sampled):
    """A function of a draw from the `usual` distribution."""

    usual: Distribution
    row_fields: ClassVar[tuple[str, ...]] = ("inputs", "usual")  # type: ignore[assignment]

    def sample(self, rng: np.random.Generator) -> Array:
        return self.draw((self.inputs, self.usual.sample(rng)))


@dataclass(frozen=True, eq=False)
class _Listed(Rowwise):
    """A distribution over the numbers of a space's joint actions."""

    base: Categorical
    space: Space
    row_fields = ("base",)

    def __len__(self) -> int:
        return len(self.base)

    def sample(self, rng: np.random.Generator) -> Array:
        return numbered_actions(self.base.sample(rng), self.space)

    def log_prob(self, actions: Array) -> Array:
        return self.base.log_prob(number_actions(actions, self.space))

    def mode(self) -> Array:
        return numbered_actions(self.base.mode(), self.space)

    def support(self, rng: np.random.Generator, draws: int) -> tuple[Array, Array]:
        numbers, weights = self.base.support(rng, draws)
        return numbered_actions(numbers, self.space), weights


def over_actions(chances: Array, space: Space) -> Distribution:
    if isinstance(space, spaces.Discrete):
        return Categorical(chances, start=int(space.start))
    return _Listed(Categorical(chances), space)
