"""The thread that keeps predictors up to date."""

import atexit
import logging
import threading
import weakref
from typing import Protocol

_log = logging.getLogger("tensor2robot")


class Member(Protocol):
    def _catch_up(self) -> object: ...


class Follower:
    """Has its members catch up every `poll_secs`, for as long as any of them is in use."""

    def __init__(self, poll_secs: float) -> None:
        self._poll_secs = poll_secs
        self._members: weakref.WeakSet[Member] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, member: Member) -> None:
        with self._lock:
            self._members.add(member)
            if self._thread is None:
                self._wake.clear()
                self._thread = threading.Thread(target=self._run, name="t2r-follow", daemon=True)
                self._thread.start()
                # Python would otherwise kill the thread inside TensorFlow, which aborts.
                atexit.register(self._stop)

    def remove(self, member: Member) -> None:
        with self._lock:
            self._members.discard(member)
            if not self._members:
                self._wake.set()

    def _stop(self) -> None:
        with self._lock:
            self._members.clear()
            self._wake.set()
            thread = self._thread
        if thread is not None:
            thread.join()

    def _run(self) -> None:
        while self._poll():
            pass

    def _poll(self) -> bool:
        self._wake.wait(self._poll_secs)
        with self._lock:
            self._wake.clear()
            members = list(self._members)
            if not members:
                self._thread = None
                atexit.unregister(self._stop)
                return False
        for member in members:
            try:
                member._catch_up()
            except Exception:  # A lost mount, say. The robot carries on, and so must this thread.
                _log.exception("Looking for a new version failed; the present one keeps serving")
        return True
