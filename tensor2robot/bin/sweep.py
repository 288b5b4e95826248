"""`t2r sweep`: `t2r train` or `t2r run` for every combination of settings and seeds."""

import argparse
import logging
import os
import shlex
import sys
from typing import TYPE_CHECKING, Any

from tensor2robot._internal import fs
from tensor2robot.bin import config
from tensor2robot.bin.run import find_experiment, local_folder
from tensor2robot.errors import ConfigError, T2RError

if TYPE_CHECKING:
    from tensor2robot.sweeps.jobs import Job

_log = logging.getLogger("tensor2robot")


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
    config.add_gin_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from tensor2robot.sweeps import jobs

    if (args.command == "run") != (args.name is not None):
        raise ConfigError("Expected `t2r sweep run EXPERIMENT`, or `t2r sweep train` with no name")
    if args.jobs < 1:
        raise ConfigError(f"--jobs: expected 1 or more, found {args.jobs}")
    seeds = " ".join(args.seeds).replace(",", " ").split()
    if not seeds or not all(seed.isdecimal() and int(seed) < 2**32 for seed in seeds):
        raise ConfigError(f"--seeds: expected whole numbers, such as 0 1 2, found {args.seeds}")
    out, planned = local_folder(args.out), jobs.plan(args.vary, [int(seed) for seed in seeds])
    command, files = [args.command], args.gin_configs
    if args.name:
        found = find_experiment(args.name)
        command.append(found.gin_file if fs.has_suffix(args.name, ".gin") else found.name)
        files = [found.gin_file, *files]

    # Reading each job's settings here finds a typo once, and not in every job's log.
    shared = _bindings(files, args.gin_bindings)
    own = {job.bindings for job in planned}
    own_bindings = {extra: _bindings(files, [*args.gin_bindings, *extra]) for extra in own}
    jobs.claim(out, " ".join(command), shared, planned)

    def has_finished(job: "Job") -> bool:
        steps = None if args.name else _max_train_steps(own_bindings[job.bindings])
        return jobs.has_finished(os.path.join(out, job.name), steps)

    commands = {
        job.name: _arguments(command, args, out, job) for job in planned if not has_finished(job)
    }
    _log.info("%d of %d jobs to do in %s", len(commands), len(planned), out)
    if args.print:
        for arguments in commands.values():
            print(shlex.join(["t2r", *arguments]))
        return
    _run_jobs(commands, out, args.jobs)
    print(f"Every job has finished. To see the results: t2r compare {shlex.quote(out)}")


def _bindings(files: list[str], bindings: list[str]) -> dict[str, Any]:
    import gin

    from tensor2robot._internal import gin_text

    try:
        config.parse_gin_config(files, bindings)
        return gin_text.bindings(gin.config_str())
    finally:
        gin.clear_config()


def _max_train_steps(bindings: dict[str, Any]) -> float:
    from tensor2robot.sweeps.jobs import STEPS
    from tensor2robot.training.job import TrainingJob

    steps = bindings.get(STEPS, TrainingJob.max_train_steps)
    steps = bindings.get(steps[1:]) if isinstance(steps, str) else steps  # A macro.
    return steps if isinstance(steps, int | float) else float("inf")  # Only the job can tell.


def _arguments(command: list[str], args: argparse.Namespace, out: str, job: "Job") -> list[str]:
    folder, bindings = os.path.join(out, job.name), [*args.gin_bindings, *job.bindings]
    if args.command == "train":
        place = [f"--model_dir={folder}"]
        bindings.append(f"train_eval_model.seed = {job.seed}")
    else:
        place = [f"--out={folder}", f"--seed={job.seed}"]
    files = [f"--gin_configs={fs.normalize(path)}" for path in args.gin_configs]
    return [*command, *place, *files, *(f"--gin_bindings={binding}" for binding in bindings)]


def _run_jobs(commands: dict[str, list[str]], out: str, at_once: int) -> None:
    from tensor2robot.sweeps import processes

    names = {os.path.join(out, f"{name}.log"): name for name in commands}
    t2r = [sys.executable, "-m", "tensor2robot.bin.t2r"]
    ended = processes.run_all({log: [*t2r, *commands[n]] for log, n in names.items()}, at_once)
    failed = []
    for count, (log, code) in enumerate(ended, 1):
        outcome = f"failed: {processes.why_it_failed(log, code)}" if code else "finished"
        _log.info("[%d/%d] %s %s", count, len(names), names[log], outcome)
        failed += [log] if code else []
    if failed:
        raise T2RError(
            f"{len(failed)} of {len(names)} jobs failed, and the others' results are kept. The "
            "same command tries only these again. Their logs:\n  " + "\n  ".join(failed)
        )
