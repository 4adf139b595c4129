"""Progress bars for long loops."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence

_PATIENCE_SECONDS = 2.0
_ONE_BAR = threading.Lock()


def track[Item](items: Sequence[Item], description: str) -> Iterator[Item]:
    """Yield `items`. On a terminal, a bar appears on stderr once the loop has proved slow."""
    started = time.monotonic()
    for done, item in enumerate(items):
        is_slow = time.monotonic() - started > _PATIENCE_SECONDS
        if is_slow and sys.stderr.isatty() and _ONE_BAR.acquire(blocking=False):
            from rich import console, markup, progress

            try:
                with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
                    name = markup.escape(description)
                    yield from bar.track(items[done:], len(items), done, description=name)
            finally:
                _ONE_BAR.release()
            return
        yield item
