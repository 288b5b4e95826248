"""`t2r sweep`: `t2r train` or `t2r run` for every combination of settings and seeds."""

import argparse
import collections
import contextlib
import dataclasses
import hashlib
import inspect
import itertools
import logging
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensor2robot._internal import fs, optional, run_folder
from tensor2robot.bin import results
from tensor2robot.bin.run import find_experiment, local_folder
from tensor2robot.config import add_gin_arguments, parse_gin_config, read_bindings
from tensor2robot.errors import ConfigError, T2RError

_SET_BY_THE_SWEEP = {"train_eval_model.seed": "--seeds", "train_eval_model.model_dir": "--out"}
_MAX_JOBS = 10_000
_log = logging.getLogger(__name__)
_POLL_SECS = 0.1


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of a sweep.

    Attributes:
      name: Its folder, relative to the sweep's. That depends on its bindings and its seed alone.
      bindings: One for each setting that varies.
      seed: Its seed.
    """

    name: str
    bindings: tuple[str, ...]
    seed: int


def plan_jobs(variations: Sequence[str], seeds: Sequence[int]) -> list[Job]:
    """Every job of `NAME = VALUE, VALUE, ...` lines and seeds, the first seed's first."""
    axes = [_parse_axis(text) for text in variations]
    _check_distinct("--vary", [name for name, _ in axes])
    _check_distinct("--seeds", seeds)
    count = len(seeds) * math.prod(len(values) for _, values in axes)
    if count > _MAX_JOBS:
        raise ConfigError(f"Expected a sweep of at most {_MAX_JOBS} jobs, found {count}")
    choices = [[(name, value) for value in values] for name, values in axes]
    return [
        Job(
            os.path.join(_name_folder(settings), f"seed-{seed}"),
            tuple(f"{name} = {value}" for name, value in settings),
            seed,
        )
        for seed in seeds
        for settings in itertools.product(*choices)
    ]


def _parse_axis(text: str) -> tuple[str, list[str]]:
    name, _, listed = (part.strip() for part in text.partition("="))
    try:
        [(name, values)] = read_bindings(f"{name} = [{listed}]").items()
    except (SyntaxError, ValueError, tokenize.TokenError):
        values = []
    if not values:
        raise ConfigError(
            f"--vary: expected NAME = VALUE, VALUE, ... in gin's syntax, found {text!r}. Text "
            "needs quotes."
        )
    if name in _SET_BY_THE_SWEEP:
        raise ConfigError(f"--vary: set {name} with {_SET_BY_THE_SWEEP[name]}")
    if len(values) == 1 and isinstance(values[0], list | tuple):
        raise ConfigError(
            f"--vary {name}: found one value, the list {listed}. To try each of its items, leave "
            "out the brackets. To keep it for every job, pass it in --gin_bindings."
        )
    _check_distinct(f"--vary {name}", texts := [repr(value) for value in values])
    return name, texts


def _check_distinct(where: str, items: Sequence[object]) -> None:
    if repeated := [item for index, item in enumerate(items) if item in items[:index]]:
        raise ConfigError(f"{where}: expected each once, found {repeated[0]} again")


def _name_folder(settings: Sequence[tuple[str, str]]) -> str:
    """Readable, and by its digest distinct even where letter case or punctuation is lost."""
    if not settings:
        return ""
    words = "_".join(f"{name.rpartition('.')[2]}-{value}" for name, value in sorted(settings))
    digest = hashlib.sha256(repr(sorted(settings)).encode()).hexdigest()[:6]
    return f"{'-'.join(re.findall(r'[A-Za-z0-9_.]+', words))[:80]}-{digest}"


def _has_finished(folder: str, max_train_steps: float | None) -> bool:
    """Whether a job's folder has a report, or a training run that ended and was asked no less."""
    if max_train_steps is None:
        return fs.exists(os.path.join(folder, "report.json"))
    record = run_folder.read_record(folder)
    return record.get("finished_at") is not None and max_train_steps <= max(
        record["finished_at"], record.get("max_train_steps", 0)
    )


def _claim_folder(
    folder: str, command: str, shared: Mapping[str, Any], jobs: Sequence[Job]
) -> None:
    """Adds jobs to a sweep's folder, unless it has results of other `shared` bindings."""
    path = os.path.join(folder, results.SWEEP_FILE)
    before = results.read_claim(path)
    if not before and (run_folder.is_training_folder(folder) or _has_finished(folder, None)):
        raise ConfigError(f"{folder} holds a single run. Choose another --out for the sweep.")
    settings = results.format_bindings({"command": command, **shared})
    if command == "train":  # More steps are harmless: each job then goes on from where it ended.
        settings.pop(results.STEPS, None)
    names = before.get("jobs", [])
    steps = 0 if before.get("command") == "train" else None
    has_results = any(_has_finished(os.path.join(folder, name), steps) for name in names)
    if settings != before.get("settings"):
        names = []
    names = list(dict.fromkeys([*names, *(job.name for job in jobs)]))
    results.claim(path, {"command": command, "settings": settings, "jobs": names}, has_results)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", choices=("train", "run"), help="what each job does")
    parser.add_argument("name", nargs="?", help="the experiment, for `run`")
    parser.add_argument("--out", required=True, metavar="DIR", help="each job gets a folder here")
    parser.add_argument(
        "--vary",
        action="extend",
        nargs="+",
        default=[],
        metavar="'NAME = A, B'",
        help="a gin parameter or macro and its values; several give every combination",
    )
    parser.add_argument("--seeds", nargs="+", default=["0,1,2"], metavar="N", help="default: 0 1 2")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="how many at a time")
    parser.add_argument(
        "--print",
        action="store_true",
        help="start nothing, and print a command for each unfinished job, for a scheduler",
    )
    add_gin_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if (args.command == "run") != (args.name is not None):
        raise ConfigError("Expected `t2r sweep run EXPERIMENT`, or `t2r sweep train` with no name")
    if args.jobs < 1:
        raise ConfigError(f"--jobs: expected 1 or more, found {args.jobs}")
    seeds = " ".join(args.seeds).replace(",", " ").split()
    if not seeds or not all(seed.isdecimal() and int(seed) < 2**32 for seed in seeds):
        raise ConfigError(f"--seeds: expected whole numbers, such as 0 1 2, found {args.seeds}")
    out, planned = local_folder(args.out), plan_jobs(args.vary, [int(seed) for seed in seeds])
    command, files = [args.command], args.gin_configs
    if args.name:
        found = find_experiment(args.name)
        command.append(found.gin_file if fs.has_suffix(args.name, ".gin") else found.name)
        files = [found.gin_file, *files]

    # Reading each job's settings here finds a typo once, and not in every job's log.
    shared = _collect_bindings(files, args.gin_bindings)
    own = {job.bindings for job in planned}
    own_bindings = {extra: _collect_bindings(files, [*args.gin_bindings, *extra]) for extra in own}
    _claim_folder(out, " ".join(command), shared, planned)

    def has_finished(job: Job) -> bool:
        steps = None if args.name else _max_train_steps(own_bindings[job.bindings])
        return _has_finished(os.path.join(out, job.name), steps)

    commands = {
        job.name: _format_arguments(command, args, out, job)
        for job in planned
        if not has_finished(job)
    }
    _log.info("%d of %d jobs to do in %s", len(commands), len(planned), out)
    if args.print:
        for arguments in commands.values():
            print(shlex.join(["t2r", *arguments]))
        return
    _run_jobs(commands, out, args.jobs)
    print(f"Every job has finished. To see the results: t2r compare {shlex.quote(out)}")


def _collect_bindings(files: list[str], bindings: list[str]) -> dict[str, Any]:
    import gin

    try:
        parse_gin_config(files, bindings)
        return read_bindings(gin.config_str())
    finally:
        gin.clear_config()


def _max_train_steps(bindings: dict[str, Any]) -> float:
    from tensor2robot.training import train_eval_model

    default = inspect.signature(train_eval_model).parameters["max_train_steps"].default
    steps = bindings.get(results.STEPS, default)
    steps = bindings.get(steps[1:]) if isinstance(steps, str) else steps  # A macro.
    return steps if isinstance(steps, int | float) else float("inf")  # Only the job can tell.


def _format_arguments(
    command: list[str], args: argparse.Namespace, out: str, job: Job
) -> list[str]:
    folder, bindings = os.path.join(out, job.name), [*args.gin_bindings, *job.bindings]
    if args.command == "train":
        place = [f"--model_dir={folder}"]
        bindings.append(f"train_eval_model.seed = {job.seed}")
    else:
        place = [f"--out={folder}", f"--seed={job.seed}"]
    files = [f"--gin_configs={fs.normalize(path)}" for path in args.gin_configs]
    return [*command, *place, *files, *(f"--gin_bindings={binding}" for binding in bindings)]


def _run_jobs(commands: dict[str, list[str]], out: str, at_once: int) -> None:
    names = {os.path.join(out, f"{name}.log"): name for name in commands}
    t2r = [sys.executable, "-m", "tensor2robot.bin.t2r"]
    ended = run_all({log: [*t2r, *commands[n]] for log, n in names.items()}, at_once)
    failed = []
    for count, (log, code) in enumerate(ended, 1):
        outcome = f"failed: {explain_failure(log, code)}" if code else "finished"
        _log.info("[%d/%d] %s %s", count, len(names), names[log], outcome)
        if code:
            failed.append(log)
    if failed:
        raise T2RError(
            f"{len(failed)} of {len(names)} jobs failed, and the others' results are kept. The "
            "same command tries only these again. Their logs:\n  " + "\n  ".join(failed)
        )


def run_all(commands: Mapping[str, Sequence[str]], at_once: int) -> Iterator[tuple[str, int]]:
    """Yields each command's log and exit code as it ends.

    Ctrl-C and SIGTERM reach the running commands, and this waits while they save.

    Args:
      commands: Each one's arguments, by the file that its output is added to.
      at_once: The most to run at a time.
    """
    waiting = collections.deque(commands)
    running: dict[str, subprocess.Popen[bytes]] = {}
    free = _share_machine(min(at_once, len(commands)))
    taken: dict[str, dict[str, str]] = {}
    with contextlib.ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            cleanup.callback(signal.signal, signal.SIGTERM, previous)
        cleanup.callback(_stop, running)
        while waiting or running:
            while waiting and free:
                log = waiting.popleft()
                taken[log] = free.pop(0)
                fs.make_dirs(os.path.dirname(log))
                with open(log, "ab") as file:
                    running[log] = subprocess.Popen(
                        commands[log],
                        stdin=subprocess.DEVNULL,
                        stdout=file,
                        stderr=file,
                        env=taken[log],
                    )
            time.sleep(_POLL_SECS)
            for log in [log for log, process in running.items() if process.poll() is not None]:
                free.append(taken.pop(log))
                yield log, running.pop(log).returncode


def _share_machine(count: int) -> list[dict[str, str]]:
    """An environment for each of `count` processes that run at once.

    Left alone, each TensorFlow would take every core, and all of the first GPU's memory.
    """
    shared = {"PYTHONUNBUFFERED": "1", **os.environ}
    if count < 2:
        return [shared]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"), str(cores // count or 1))
    shared = threads | {"TF_FORCE_GPU_ALLOW_GROWTH": "true"} | shared
    if "CUDA_VISIBLE_DEVICES" in shared:
        gpus = shared["CUDA_VISIBLE_DEVICES"].split(",")
    else:
        gpus = [str(index) for index in range(len(optional.list_nvidia_cards()))]
    if not gpus:
        return [shared] * count
    # With more GPUs than processes each gets several, and with fewer they are dealt round again.
    shares = [gpus[index % len(gpus) :: count] for index in range(count)]
    return [shared | {"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in shares]


def _stop(running: Mapping[str, "subprocess.Popen[bytes]"]) -> None:
    for process in running.values():
        process.terminate()
    for process in running.values():
        process.wait()


def explain_failure(log: str, code: int) -> str:
    """A failed command's message, or the last line of its traceback."""
    if code < 0:
        return f"killed by signal {-code} ({signal.strsignal(-code)})"
    lines = fs.read_bytes(log).decode(errors="replace").strip().splitlines()[-12:]
    starts = [index for index, line in enumerate(lines) if line.startswith("t2r: error: ")]
    return "\n  ".join(lines[starts[-1] if starts else -1 :]) or f"exit code {code}"
