"""Check an adapter on logged rows against the way that its object acts by itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import bdtr, bdtrc

from gym_ope.batches import Array, Batch, count_rows, take
from gym_ope.errors import PolicyError
from gym_ope.policies.arrays import Method, Network
from gym_ope.policies.base import Policy
from gym_ope.policies.batching import replay
from gym_ope.policies.distributions import Distribution

if TYPE_CHECKING:
    from gym_ope.data import Dataset

type Reader = Callable[[Batch], Distribution]
# A correct policy fails a check with at most about this probability.
FALSE_ALARM = 1e-6
_N_ROWS, _N_EPISODES, _N_ALONE, _N_DRAWS = 64, 4, 8, 4
# A disagreement that recurs this often without change is not due to chance.
_REPEATS = 32


class MismatchError(PolicyError):
    """The adapter would score another policy than the one that the object follows."""


@contextmanager
def attempt() -> Iterator[None]:
    """A check that cannot run shows nothing. A fault in the log will come up again, by its row."""
    try:
        yield
    except MismatchError:
        raise
    except Exception:
        return


@contextmanager
def _refusing(method: str, remedy: str) -> Iterator[None]:
    """Around a call of the object's own way to act, where nothing else vouches for the adapter."""
    try:
        yield
    except Exception as error:
        raise MismatchError(
            f"{method} fails on a logged row ({type(error).__name__}: {error}), so nothing shows "
            f"that the right policy would be scored. {remedy}"
        ) from error


def episode_starts(data: Dataset, n_steps: int) -> list[Array]:
    """The rows of the first `n_steps` steps, for each of a few episodes."""
    bounds = (data.offsets[episode : episode + 2] for episode in _spread(len(data), _N_EPISODES))
    return [np.arange(first, min(end, first + n_steps)) for first, end in bounds]


def are_likeliest(actions: Array, ours: Distribution, rounding: float = 1e-3) -> Array:
    """Whether each row's action is the mode. Rounding may break a near tie either way."""
    if actions.dtype.kind == "f" or not ours.has_density:
        return _close(ours.mode(), actions, rounding)
    return ours.log_prob(actions) >= ours.log_prob(ours.mode()) - rounding


def check_agent(policy: Policy, data: Dataset) -> None:
    """The mode must be what the agent's own `predict` does when it is deterministic."""
    if policy.samples_only:  # It acts through that predict already.
        return
    rows = _spread(data.n_steps, _N_ROWS)
    offsets = np.arange(len(rows) + 1)
    if policy.uses_memory:
        episodes = episode_starts(data, _N_ROWS // _N_EPISODES)
        rows, offsets = np.concatenate(episodes), np.cumsum([0, *map(len, episodes)])
    observations, actions, masks = take((data.observations, data.actions, data.masks), rows)
    with attempt():
        ours, context, _ = replay(policy, observations, actions, offsets, masks)
        with _refusing("The model's predict", "Mend it, or pass a function that acts."):
            own = policy.agent_actions(context, 1, np.random.default_rng(0), deterministic=True)[0]
        for row in np.flatnonzero(~are_likeliest(own, ours)):
            raise MismatchError(
                f"At a logged row, the model's predict takes {own[row]}, but its network's "
                f"distribution favours {ours.mode()[row]}. Pass a function that calls predict."
            )


def check_network(network: Network, read: Reader, data: Dataset, made_greedy: bool) -> None:
    """`read`, which runs it in batches, must agree with single rows and with its acting method."""
    observations = take(data.observations, _spread(data.n_steps, _N_ROWS))
    with attempt(), network.acting_methods() as methods:
        for name, act in methods.items():
            with attempt():
                _check_method(name, act, network, read, observations, made_greedy)
    with attempt():
        _check_rows(network, read, take(observations, _spread(count_rows(observations), _N_ALONE)))


def _check_rows(network: Network, read: Reader, batch: Batch) -> None:
    def summary(distribution: Distribution) -> Array:
        """The mode and, among finite actions, its probability."""
        modes = distribution.mode()
        if modes.dtype.kind == "f" or not distribution.has_density:
            return modes
        return np.column_stack(
            [modes.reshape(len(modes), -1), np.exp(distribution.log_prob(modes))]
        )

    def answers() -> Array:
        alone = np.concatenate([summary(read(row)) for row in _single_rows(batch)])
        return np.stack([alone, summary(read(batch))])

    alone, together = found = answers()
    # One difference may be a tie between actions.
    if (~_close(alone, together, network.rounding)).sum() > 1 and _recurs(found, answers):
        raise MismatchError(
            "The network answers a logged row differently alone than in a batch, as with a softmax "
            "over dim=0 or an export in training mode. Mend that, or pass a function of one "
            "observation that calls it."
        )


def _check_method(
    name: str, act: Method, network: Network, read: Reader, batch: Batch, made_greedy: bool
) -> None:
    ours, rows = read(batch), _single_rows(batch)
    is_guessed = network.outputs.guessed_logits and not made_greedy
    say = 'Say what forward returns, with outputs="values" or "logits", or pass a function.'
    with _refusing(f"The module's {name}", say) if is_guessed else nullcontext():
        draws = [np.concatenate([act(row) for row in rows]) for _ in range(_N_DRAWS)]
    agree = np.array([are_likeliest(drawn, ours, network.rounding) for drawn in draws])
    row, remedy = int(agree.any(axis=0).argmin()), f"Pass a function that calls {name}"
    found = np.array([draws[0][row], ours.mode()[row]])
    if not agree[0, row] and _recurs(found, lambda: [act(rows[row])[0], read(batch).mode()[row]]):
        raise MismatchError(
            f"At a logged row, the module's {name} takes {found[0]}, but its forward favours "
            f"{found[1]}. {remedy}, or torch.nn.Sequential(module) to score its forward."
        )
    if not is_guessed:
        return
    hits = sum(_close(drawn, ours.mode(), 0).sum() for drawn in draws)
    chance = np.exp(ours.log_prob(ours.mode())).mean()
    if min(bdtr(hits, agree.size, chance), bdtrc(hits - 1, agree.size, chance)) < FALSE_ALARM:
        raise MismatchError(
            f"The module's {name} takes the best action in {hits / agree.size:.0%} of its draws at "
            f"logged rows, and a softmax of its forward in {chance:.0%}. {remedy}, or say what "
            'forward returns, with outputs="values" or "logits".'
        )


def _recurs(found: Array, ask: Callable[[], Any]) -> bool:
    return all(np.array_equal(ask(), found) for _ in range(_REPEATS))


def _single_rows(batch: Batch) -> list[Batch]:
    return [take(batch, slice(row, row + 1)) for row in range(count_rows(batch))]


def _close(first: Array, second: Array, rounding: float) -> Array:
    close = np.isclose(first, second, rtol=rounding, atol=rounding)
    return np.asarray(close.reshape(len(close), -1).all(axis=1))


def _spread(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)
