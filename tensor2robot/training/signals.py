"""Holds back Ctrl-C and SIGTERM until the trainer has saved."""

import signal
import threading
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class DeferredSignals:
    """Inside, a signal only sets `received`, and acts as the block ends. Ctrl-C again acts now.

    Attributes:
      received: The first signal, or None. A worker sets it when another worker got one.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if kind is None and self.received is not None:
            self._act(self.received, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Job schedulers send SIGTERM more than once; only a person means "now" by repeating it.
        if self.received is not None and number == signal.SIGINT:
            self._act(number, frame)
        self.received = number

    def _act(self, number: int, frame: FrameType | None) -> None:
        if callable(handler := self._previous.get(number)):
            handler(number, frame)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
