"""Showing how many blocks are done, and the time that is left."""

import sys
import time

from tqdm.auto import tqdm

_SECONDS_BETWEEN_LINES = 60


class BlockProgress(tqdm):
    """A progress bar on a terminal. A redirected log gets a plain line instead, at most once a minute."""

    def __init__(self, description: str, done: int, total: int) -> None:
        super().__init__(None, description, total, leave=False, unit="block", initial=done, smoothing=0, disable=None)
        self._description, self._total = description, total
        self._first = self._done = done
        self._started = self._logged = time.monotonic()

    def advance(self) -> None:
        self._done += 1
        self.update()
        now = time.monotonic()
        if self.disable and now - self._logged >= _SECONDS_BETWEEN_LINES:
            self._logged = now
            left = self.format_interval((now - self._started) / (self._done - self._first) * (self._total - self._done))
            print(f"{self._description}: {self._done} of {self._total} blocks, {left} left", file=sys.stderr)
