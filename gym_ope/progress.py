"""Progress bars for long loops."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
_PATIENCE_SECONDS = 2.0


def track(items: Sequence[Item], description: str) -> Iterator[Item]:
    """Yield `items`. On a terminal, a bar appears on stderr once the loop has proved slow."""
    started = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - started > _PATIENCE_SECONDS and sys.stderr.isatty():
            from rich import console, markup, progress

            with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
                yield from bar.track(
                    items[done:], len(items), done, description=markup.escape(description)
                )
            return
        yield item
