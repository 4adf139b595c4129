"""Ask a policy about many decisions at once: a batch of states, or a whole log."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from gym_ope.batches import (
    Array,
    Batch,
    Space,
    concatenate,
    distinct_rows,
    leaf_spaces,
    leaves,
    map_leaves,
    take,
)
from gym_ope.errors import PolicyError
from gym_ope.policies.base import Context, Decision, Policy
from gym_ope.policies.distributions import Distribution, join
from gym_ope.policies.validation import RowError, rows_of

ROWS_AT_ONCE = 8192
_VALUES_AT_ONCE = 2**22
# Wider integer observations, such as images, seldom recur.
_WIDEST_STATE = 64


class Replay(NamedTuple):
    """A policy at every logged step, with the memory that went in and the one that came out."""

    distribution: Distribution
    context: Context
    next_memory: Batch


def decide(policy: Policy, context: Context) -> Decision:
    """`policy.decide` in chunks, and once for each distinct state where states are finite.

    >>> from gym_ope.policies import as_policy
    >>> policy = as_policy(lambda state: [0.2, 0.8] if state else [1, 0], spaces.Discrete(2))
    >>> decide(policy, Context(np.array([1, 0, 1]), np.zeros(3, int))).distribution.mode()
    array([1, 0, 1])
    """
    if policy.is_lookup or len(context) < 2:
        return policy.decide(context)
    if policy.uses_memory or not recurs(context.observations):
        return _in_chunks(policy, context)
    steps = context.steps if policy.uses_step else None
    masks = None if context.masks is None else np.packbits(context.masks.astype(bool), axis=1)
    examples, codes = distinct_rows((context.observations, steps, masks))
    with rows_of(examples):
        decision = _in_chunks(policy, replace(context.take(examples), visits=np.bincount(codes)))
    return Decision(decision.distribution.take(codes))


def replay(
    policy: Policy,
    observations: Batch,
    actions: Array,
    offsets: Array,
    masks: Array | None = None,
    *,
    steps: Array | None = None,
    episode_ids: Sequence[Any] | Array | None = None,
) -> Replay:
    """The policy's distribution at every row of a log, given the logged episode so far.

    Episode i is rows `offsets[i]:offsets[i + 1]`. Pass `steps` if you have them already, and
    `episode_ids` to name episodes in errors.

    >>> from gym_ope.policies import as_policy
    >>> repeat = lambda state, history: history[-1].action if history else 0
    >>> policy = as_policy(repeat, spaces.Discrete(3))
    >>> log = np.zeros(4, int), np.array([2, 1, 1, 2]), np.array([0, 3, 4])
    >>> replay(policy, *log).distribution.mode()
    array([0, 2, 1, 0])
    """
    offsets = np.asarray(offsets)
    if steps is None:
        steps = np.arange(offsets[-1])
        steps -= np.repeat(offsets[:-1], np.diff(offsets))
    context = Context(observations, steps, masks)
    try:
        if policy.uses_memory:
            context = replace(context, previous_actions=np.roll(actions, 1, axis=0))
            return _in_step(policy, context, offsets)
        return Replay(decide(policy, context).distribution, context, None)
    except RowError as error:
        episode = int(np.searchsorted(offsets, error.row, side="right")) - 1
        name = episode if episode_ids is None else episode_ids[episode]
        raise PolicyError(f"Episode {name}, step {steps[error.row]}: {error}") from None


def recurs(batch: Batch) -> bool:
    """Whether the rows are a few integers each, so that equal rows are worth finding."""
    return (
        all(leaf.dtype.kind in "biu" for leaf in leaves(batch)) and _width(batch) <= _WIDEST_STATE
    )


def _width(batch: Batch) -> int:
    return sum(math.prod(leaf.shape[1:]) for leaf in leaves(batch))


def _chunk_size(policy: Policy, observations: Batch) -> int:
    width = _width(observations)
    if policy.observation_space is not None:
        # A network sees categories one-hot.
        width = max(width, sum(map(spaces.flatdim, leaf_spaces(policy.observation_space))))
    return min(max(_VALUES_AT_ONCE // max(width, 1), 1), ROWS_AT_ONCE)


def _in_chunks(policy: Policy, context: Context) -> Decision:
    size = _chunk_size(policy, context.observations)
    if len(context) <= size:
        return policy.decide(context)
    samples_only = policy.samples_only
    chunks = [range(len(context))[first : first + size] for first in range(0, len(context), size)]
    decisions = []
    for rows in chunks:
        with rows_of(rows):
            decisions.append(policy.decide(context.take(slice(rows.start, rows.stop))))
        if policy.samples_only and not samples_only:
            return _in_chunks(policy, context)  # Earlier chunks mistook its draws for certain.
    distributions, memories = zip(*decisions, strict=True)
    return Decision(join(distributions, [len(rows) for rows in chunks]), concatenate(memories))


def _in_step(policy: Policy, context: Context, offsets: Array) -> Replay:
    """Advance all episodes together, longest first, so that those still running are a prefix."""
    lengths = np.diff(offsets)
    firsts = offsets[:-1][np.argsort(-lengths, kind="stable")]
    running = np.bincount(context.steps).tolist()
    samples_only = policy.samples_only
    distributions, memory, memories = [], None, None
    positions, done = np.empty(len(context), np.int64), 0
    for step, count in enumerate(running):
        rows = firsts[:count] + step
        now = replace(context.take(rows), memory=take(memory, slice(count)))
        with rows_of(rows):
            distribution, memory = decide(policy, now)
        if policy.samples_only and not samples_only:
            return _in_step(policy, context, offsets)
        if step == 0:
            memories = blank(memory, len(context) + 1)
        map_leaves(lambda store, new, at=rows + 1: store.__setitem__(at, new), memories, memory)
        distributions.append(distribution)
        positions[rows] = np.arange(done, done + count)
        done += count
    # What came out of one row goes into the next, so both are views of one array.
    context = replace(context, memory=take(memories, slice(-1)))
    distribution = join(distributions, running).take(positions)
    return Replay(distribution, context, take(memories, slice(1, None)))


def require_memory(context: Context) -> None:
    if context.memory is None and context.steps.any():
        raise PolicyError(
            "The policy depends on the episode so far, but was asked about a later step without "
            "its memory. Use replay for a log, or hand back the memory of the previous decision."
        )


def unstack(batch: Batch) -> list[Any]:
    """The rows of a batch, as an env would return them one by one."""
    if isinstance(batch, dict):
        columns = [unstack(part) for part in batch.values()]
        return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(batch, tuple):
        return list(zip(*map(unstack, batch), strict=True))
    return list(batch.tolist() if batch.ndim == 1 else batch)


def blank(like: Batch, n_rows: int) -> Batch:
    return map_leaves(lambda leaf: np.zeros((n_rows, *leaf.shape[1:]), leaf.dtype), like)


def samples(space: Space, count: int, rng: np.random.Generator) -> list[Any]:
    """Elements of `space`, whose own generator is left alone."""
    space = copy.deepcopy(space)
    space.seed(int(rng.integers(2**31)))
    return [map_leaves(_moderate, space.sample()) for _ in range(count)]


def _moderate(value: Any) -> Any:
    """Bounds near float32's limit stand for no bound, and samples there overflow a network."""
    return np.where(np.abs(value) > 1e30, np.sign(value), value)[()]
