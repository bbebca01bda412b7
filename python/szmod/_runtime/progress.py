"""A progress bar that costs short runs nothing."""

import math
import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

SECONDS_BEFORE_SHOWING = 1.0


class ProgressBar:
    def __init__(self, get_progress: Callable[[], Any], enabled: bool | None) -> None:
        """With `enabled=None`, it shows long runs on a terminal."""
        self._get_progress, self._disable = get_progress, None if enabled is None else not enabled
        self._show_time = time.monotonic() + (0 if enabled else SECONDS_BEFORE_SHOWING)
        self._bar: Any = None

    def update(self) -> None:
        if self._bar is not None:
            self._bar.update(self._get_progress()[0] - self._bar.n)
        elif not self._disable and time.monotonic() >= self._show_time:
            completed, total, unit = self._get_progress()
            total = None if total == math.inf else total
            self._bar = tqdm(total=total, initial=completed, unit=f" {unit}", disable=self._disable)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
