"""Cut a stored log into pieces of whole episodes that any process can read for itself."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gym_ope.batches import Space, leaf_spaces
from gym_ope.data import storage
from gym_ope.data.dataset import Dataset, PathName, join_groups
from gym_ope.data.episodes import joined_range

PIECE_STEPS = 2**20
_PIECE_BYTES = 128 * 2**20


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
        logs = [log for place in self.groups.items() for log in storage.read_groups(*place)]
        return join_groups(logs, horizon=self.horizon, reward_range=self.reward_range)


def plan_pieces(path: PathName, most_steps: int = PIECE_STEPS) -> list[Piece]:
    """Pieces of about equal size, in the log's order. Only the parts' headers are read."""
    headers = storage.read_headers(Path(path).absolute())
    first = next(iter(headers.values()))
    width = step_bytes(first["observation_space"], first["action_space"])
    most_steps = min(most_steps, _PIECE_BYTES // width + 1)
    total = sum(sum(stored["groups"]) for stored in headers.values())
    count, done = math.ceil(total / most_steps), 0
    shares: list[dict[Path, list[int]]] = [{} for _ in range(count)]
    sizes = [0] * count
    for part, stored in headers.items():
        for group, size in enumerate(stored["groups"]):
            place = (done + size // 2) * count // total
            shares[place].setdefault(part, []).append(group)
            sizes[place] += size
            done += size
    horizon = storage.horizon_of(headers)
    reward_range = joined_range([stored["reward_range"] for stored in headers.values()])
    filled = [(share, size) for share, size in zip(shares, sizes, strict=True) if size]
    return [Piece(number, *each, horizon, reward_range) for number, each in enumerate(filled)]


def step_bytes(observation_space: Space, action_space: Space) -> int:
    """About how much memory one logged step takes."""
    leaves = leaf_spaces(observation_space)
    observation = sum(math.prod(s.shape or ()) * np.dtype(s.dtype).itemsize for s in leaves)
    return 2 * observation + 8 * int(np.sum(getattr(action_space, "n", 1))) + 64
