"""Choose among families by how well they replay episodes that they have not seen."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.models.dynamics import bases
from gym_ope.models.dynamics.motion import Changes, Learner, Motion
from gym_ope.models.dynamics.neighbours import local_linear
from gym_ope.models.dynamics.ridge import ridge
from gym_ope.models.dynamics.transitions import Inputs, Transitions

_WINDOWS = 300
_WINDOW_STEPS = 20
_EXACT = 2e-4


class Windows:
    """Stretches of logged episodes, to be replayed from their first state with their actions."""

    def __init__(self, transitions: Transitions) -> None:
        data = transitions.log.data
        firsts = transitions.some(transitions.has_successor, _WINDOWS)
        ends = data.offsets[data.episodes[firsts] + 1]
        ends = ends - ~transitions.has_successor[ends - 1]
        order = np.argsort(firsts - ends, kind="stable")  # those still running are a prefix
        self.firsts, lengths = firsts[order], (ends - firsts)[order]
        steps = range(min(_WINDOW_STEPS, lengths.max(initial=0)))
        self.rows = [self.firsts[lengths > step] + step for step in steps]
        self.members = transitions.held_out_members[self.firsts]
        self.inputs = [transitions.before(rows) for rows in self.rows]
        self.after = [transitions.after(rows) for rows in self.rows]

    def error(self, advance: Callable[[int, Inputs, Array], Array]) -> float:
        """The replay's error, as a share of the error of assuming that nothing changes.

        It is a mean over steps and coordinates, so a slow coordinate counts as much as a fast one.
        """
        if not self.rows:
            return 0.0
        first = states = self.inputs[0].states
        shares = []
        for step, (inputs, after) in enumerate(zip(self.inputs, self.after, strict=True)):
            count = len(after)
            states = advance(step, inputs._replace(states=states[:count]), self.members[:count])
            errors, naive = (np.abs(x - after).mean(axis=0) for x in (states, first[:count]))
            shares.append(
                (
                    errors.sum() / max(naive.sum(), 1e-12),
                    *(errors / np.maximum(naive, 1e-3 * naive.max() + 1e-12)),
                )
            )
        table = np.minimum(shares, 5.0)
        return float(table[:, 1:].mean())


class Ranked(NamedTuple):
    error: float
    motion: Motion


def families(changes: Changes) -> Iterator[tuple[str, Learner]]:
    examples = changes.examples
    yield "linear", lambda examples: ridge(examples, bases.linear(examples))
    for degree in (2, 3, 5):
        while degree > 3 and bases.count_terms(examples, degree) > bases.MOST_FEATURES:
            degree -= 1
        if bases.count_terms(examples, degree) <= bases.MOST_FEATURES:
            yield (
                f"polynomial of degree {degree}",
                partial(lambda d, e: ridge(e, bases.polynomial(e, d)), degree),
            )
    yield "radial", lambda e: ridge(e, bases.radial(e, 0.7))
    yield "local linear", local_linear


def rank(changes: Changes) -> list[Ranked]:
    windows, ranked = Windows(changes.transitions), []
    for name, learner in dict(families(changes)).items():
        motion = Motion(changes, name, learner(changes.examples))
        error = windows.error(lambda step, inputs, members, own=motion: own(inputs, members))
        ranked.append(Ranked(error, motion))
        if error < _EXACT:
            break
    return sorted(ranked, key=lambda entry: entry.error)
