"""Cut a stored log into pieces of whole episodes that any process can read for itself."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gym_ope.batches import Space, leaf_spaces
from gym_ope.data import storage
from gym_ope.data.combine import joined_range
from gym_ope.data.dataset import Dataset, PathName

PIECE_STEPS = 2**20
_OBSERVATION_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Piece:
    """Some row groups of some parts, with the horizon and reward range of their whole log."""

    number: int
    groups: dict[Path, list[int]]
    n_steps: int
    horizon: int
    reward_range: tuple[float, float] | None

    def verify(self) -> None:
        """Check the checksum of each part that starts in this piece."""
        for part, groups in self.groups.items():
            if groups[0] == 0:
                storage.verify(part)

    def read(self) -> Dataset:
        logs = [storage.read_part(part, groups) for part, groups in self.groups.items()]
        data = logs[0] if len(logs) == 1 else Dataset.concatenate(logs)
        return replace(data, horizon=self.horizon, reward_range=self.reward_range)


def plan_pieces(path: PathName, most_steps: int = PIECE_STEPS) -> list[Piece]:
    """Pieces of about equal size, in the log's order. Only the parts' headers are read."""
    headers = storage.read_headers(Path(path).absolute())
    first = next(iter(headers.values()))
    most_steps = min(most_steps, _OBSERVATION_BYTES // _bytes_of(first["observation_space"]) + 1)
    total = sum(sum(facts["groups"]) for facts in headers.values())
    count, done = math.ceil(total / most_steps), 0
    shares: list[dict[Path, list[int]]] = [{} for _ in range(count)]
    sizes = [0] * count
    for part, facts in headers.items():
        for group, size in enumerate(facts["groups"]):
            place = (done + size // 2) * count // total
            shares[place].setdefault(part, []).append(group)
            sizes[place] += size
            done += size
    horizon = storage.horizon_of(headers)
    reward_range = joined_range([facts["reward_range"] for facts in headers.values()])
    filled = [(share, size) for share, size in zip(shares, sizes, strict=True) if size]
    return [Piece(number, *each, horizon, reward_range) for number, each in enumerate(filled)]


def _bytes_of(space: Space) -> int:
    leaves = leaf_spaces(space)
    return max(sum(math.prod(s.shape or ()) * np.dtype(s.dtype).itemsize for s in leaves), 1)
