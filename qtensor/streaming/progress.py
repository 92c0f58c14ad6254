"""Showing how many blocks are done, and the time that is left."""

import sys
import time
from typing import Self

from tqdm.auto import tqdm

_SECONDS_BETWEEN_LINES = 60


class BlockProgress:
    """A progress bar on a terminal. A redirected log gets a plain line instead, at most once a minute."""

    def __init__(self, description: str, done: int, total: int) -> None:
        self._bar = tqdm(None, description, total, leave=False, unit="block", initial=done, smoothing=0, disable=None)
        self._description, self._total = description, total
        self._first = self._done = done
        self._started = self._logged = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self) -> None:
        self._done += 1
        self._bar.update()
        now = time.monotonic()
        if self._bar.disable and now - self._logged >= _SECONDS_BETWEEN_LINES:
            self._logged = now
            left = tqdm.format_interval((now - self._started) / (self._done - self._first) * (self._total - self._done))
            print(f"{self._description}: {self._done} of {self._total} blocks, {left} left", file=sys.stderr)
