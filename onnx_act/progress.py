"""Progress of long work, on standard error."""

import sys
import time
from collections.abc import Iterator, Sequence

SECONDS_BETWEEN_LINES = 10


def track[Item](items: Sequence[Item], description: str) -> Iterator[Item]:
    """A bar on a terminal. Elsewhere, such as in a CI log, a plain line now and then."""
    if sys.stderr.isatty():
        from rich import console, markup, progress

        yield from progress.track(
            items, markup.escape(description), console=console.Console(stderr=True), transient=True
        )
        return
    shown = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - shown > SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            print(f"{description}: {done} of {len(items)}", file=sys.stderr, flush=True)
        yield item
