"""Runs commands side by side, each with a log of its own."""

import collections
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from tensor2robot._internal import fs

_POLL_SECS = 0.1


def run_all(commands: Mapping[str, Sequence[str]], at_once: int) -> Iterator[tuple[str, int]]:
    """Yields each command's log and exit code as it ends.

    Ctrl-C and SIGTERM reach the running commands, and this waits while they save.

    Args:
      commands: Each one's arguments, by the file that its output is added to.
      at_once: The most to run at a time.
    """
    waiting = collections.deque(commands)
    running: dict[str, subprocess.Popen[bytes]] = {}
    environment = _shares(min(at_once, len(commands))) | {"PYTHONUNBUFFERED": "1", **os.environ}
    with contextlib.ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            cleanup.callback(signal.signal, signal.SIGTERM, previous)
        cleanup.callback(_stop, running)
        while waiting or running:
            while waiting and len(running) < at_once:
                fs.make_dirs(os.path.dirname(log := waiting.popleft()))
                with open(log, "ab") as file:
                    running[log] = subprocess.Popen(
                        commands[log],
                        stdin=subprocess.DEVNULL,
                        stdout=file,
                        stderr=file,
                        env=environment,
                    )
            time.sleep(_POLL_SECS)
            for log in [log for log, process in running.items() if process.poll() is not None]:
                yield log, running.pop(log).returncode


def _shares(count: int) -> dict[str, str]:
    """Left alone, each TensorFlow would take every core and all of a GPU's memory."""
    if count < 2:
        return {}
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"), str(cores // count or 1))
    return threads | {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def _stop(running: Mapping[str, "subprocess.Popen[bytes]"]) -> None:
    for process in running.values():
        process.terminate()
    for process in running.values():
        process.wait()


def why_it_failed(log: str, code: int) -> str:
    """A failed command's message, or the last line of its traceback."""
    if code < 0:
        return f"killed by signal {-code} ({signal.strsignal(-code)})"
    lines = fs.read_bytes(log).decode(errors="replace").strip().splitlines()[-12:]
    starts = [index for index, line in enumerate(lines) if line.startswith("t2r: error: ")]
    return "\n  ".join(lines[starts[-1] if starts else -1 :]) or f"exit code {code}"
