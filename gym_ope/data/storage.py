"""A stored log: a directory of Parquet parts, each written whole or not at all.

`parquet` loads PyArrow, so it is imported only where a part is read or written.
"""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gym_ope.data import header
from gym_ope.data.episodes import (
    IDENTITY,
    Episodes,
    difference,
    identity,
    may_share_episodes,
    refuse_cut_episodes,
)
from gym_ope.errors import LogError

_PART_NAME = re.compile(r"part-\d+-[0-9a-f]+-(?P<checksum>[0-9a-f]{16})")


class LogWriter:
    """Adds episodes to the log in the directory `path`. Several processes may do so at once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._last_time = 0
        # This writer's latest part stands for the log, which spares reading a header each time.
        self._latest: tuple[Path, dict[str, Any]] | None = None
        self._info_shapes: dict[str, list[int]] = {}
        if self.path.is_file():
            raise LogError(f"{self.path} is a file, and a log is a directory. Give another path.")

    def append(self, data: Episodes) -> Path:
        """Write `data` as one new part, which is on disk when this returns, and give its path.

        After an `OSError`, such as a full disk, the log is as it was and the call may be repeated.
        """
        with self._locked():
            part, stored = self._latest or (None, None)
            if not (part and part.exists()):
                stored, self._info_shapes = None, {}
            require_match(self.path, identity(data), stored)
            shapes = {key: list(column.shape[1:]) for key, column in data.infos.items()}
            if not shapes.items() <= self._info_shapes.items():
                _require_info_shapes(self.path, shapes)
            _require_new_episodes(self.path, data)
            part = self._write(data)
            self._info_shapes |= shapes
            return part

    def create(self, data: Episodes) -> Path:
        """Like `append`, but only where there is no log yet."""
        with self._locked():
            if any(_part_files(self.path)):
                raise LogError(
                    f"{self.path} already holds a log. Save to another directory, or add these "
                    "episodes to it with gym_ope.data.LogWriter(path).append(data)."
                )
            return self._write(data)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock

        missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            _sync_directory(folder.parent)
        with FileLock(self.path / ".lock"):
            yield

    def _write(self, data: Episodes) -> Path:
        from gym_ope.data import parquet

        header.revalidate(data)
        self._last_time = max(time.time_ns(), self._last_time + 1)
        stamp = f"{self._last_time:019d}-{secrets.token_hex(4)}"
        content = parquet.encode(data, stamp)
        part = self.path / f"part-{stamp}-{_checksum(hashlib.sha256(content))}.parquet"
        _publish(content, part)
        self._latest = part, identity(data)
        return part


def require_match(path: Path, new: dict[str, Any], stored: dict[str, Any] | None = None) -> None:
    """Raise `LogError` unless the log, if there is one, has the identity of the `new` episodes."""
    if stored is None and (part := next(_part_files(path), None)):
        stored = _header(part)
    if stored and (mismatch := difference(new, stored)):
        raise LogError(
            f"These episodes do not match the log in {path}: their {mismatch}. "
            "Write them to another directory."
        )


def _require_new_episodes(path: Path, data: Episodes) -> None:
    from gym_ope.data import parquet

    if data.layout is None:
        return
    for part in _part_files(path):
        if may_share_episodes(_header(part)["layout"], data.layout):
            with _naming(part):
                stored = parquet.read_ids(part)
            refuse_cut_episodes(data.episode_ids, stored)


def _require_info_shapes(path: Path, shapes: dict[str, list[int]]) -> None:
    for part in _part_files(path):
        for key, stored in _header(part)["infos"].items():
            if shapes.get(key, stored) != stored:
                raise LogError(
                    f"The log in {path} holds infos[{key!r}] in the shape {tuple(stored)}, not "
                    f"{tuple(shapes[key])}. Rename it, or write to another directory."
                )


def read_headers(path: str | os.PathLike[str]) -> dict[Path, dict[str, Any]]:
    """Each part's header, oldest first. They must all belong to one log."""
    first, *others = _find_parts(Path(path))
    headers = {first: _header(first)}
    shared = {key: headers[first][key] for key in IDENTITY}
    for part in others:
        stored = _header(part)
        if mismatch := difference({key: stored[key] for key in IDENTITY}, shared):
            verify(first)
            verify(part)
            raise LogError(
                f"{part} does not match {first.name}: its {mismatch}. "
                "Keep each log in a directory of its own."
            )
        headers[part] = stored | shared  # one copy of the spaces, however many parts
    return headers


def horizon_of(headers: dict[Path, dict[str, Any]]) -> int:
    return int(max(stored["horizon"] or stored["longest_episode"] for stored in headers.values()))


def verify(part: Path) -> None:
    """Raise `LogError` unless the part has the checksum that its name holds."""
    name = _PART_NAME.search(part.name)
    if name is None:
        raise LogError(
            f"{part} was renamed, and its name held its checksum. Restore the name, or move the "
            "file out if it is a copy of another part."
        )
    with part.open("rb") as file, _naming(part):
        if name["checksum"] != _checksum(hashlib.file_digest(file, "sha256")):
            raise ValueError("its checksum does not match")


def read_part(part: Path) -> list[Episodes]:
    verify(part)
    return read_groups(part)


def read_groups(part: Path, groups: Iterable[int] | None = None) -> list[Episodes]:
    """The episodes of each of these row groups of a part, or of all of them."""
    from gym_ope.data import parquet

    with _naming(part):
        return parquet.read_groups(part, groups)


def _find_parts(path: Path) -> list[Path]:
    if not path.exists():
        raise LogError(f"There is no log at {path}. Check the path.")
    # A copy, such as 'Copy of part-...', holds the name of its original, which is shorter.
    parts: dict[str, Path] = {}
    for part in [path] if path.is_file() else sorted(_part_files(path), key=lambda p: len(p.name)):
        name = _PART_NAME.search(part.name)
        parts.setdefault(name[0] if name else part.name, part)
    if not parts:
        raise LogError(f"The log at {path} is empty. Check the path, or record an episode first.")
    return [parts[name] for name in sorted(parts)]


def _part_files(directory: Path) -> Iterator[Path]:
    """The files that pandas would read as well: names that start with '.' or '_' are not data."""
    if directory.is_dir():
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name.endswith(".parquet") and not entry.name.startswith((".", "_")):
                    yield Path(entry.path)


def _header(part: Path) -> dict[str, Any]:
    from gym_ope.data import parquet

    with _naming(part):
        return parquet.read_header(part)


@contextmanager
def _naming(part: Path) -> Iterator[None]:
    """Turn any failure to understand a file into an error that names it."""
    from gym_ope.data import parquet

    try:
        yield
    except parquet.NewerFormatError, PermissionError:
        raise
    except parquet.READ_ERRORS as error:
        if _PART_NAME.search(part.name):
            raise LogError(
                f"{part} is damaged ({error}). Restore it from a copy, or move it out of the "
                "directory to use the other parts."
            ) from error
        raise LogError(
            f"{part} is not part of a gym_ope log. Read a table with Dataset.from_table, "
            "and keep other Parquet files out of a log's directory."
        ) from error


def _checksum(digest: Any) -> str:
    return str(digest.hexdigest()[:16])


def _publish(content: Any, part: Path) -> None:
    """Only the lock's holder writes, so the next writer reuses a draft that a crash left."""
    draft = part.with_name(".draft")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(part)
        _sync_directory(part.parent)
    except OSError as error:
        draft.unlink(missing_ok=True)
        part.unlink(missing_ok=True)
        error.filename = str(part.parent)
        raise


def _sync_directory(directory: Path) -> None:
    if os.name == "posix":  # Windows cannot open a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
