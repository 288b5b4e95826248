"""A period of steps or of seconds."""

import time


class Every:
    """Due at each multiple of `steps`; without those, `secs` after the last time; else never."""

    def __init__(self, steps: int | None, secs: float | None = None) -> None:
        self.steps, self._secs = steps, secs
        self.restart()

    def restart(self) -> None:
        """Counts the seconds from now."""
        self._since = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self.steps:
            return step % self.steps == 0
        return self._secs is not None and time.monotonic() - self._since >= self._secs
