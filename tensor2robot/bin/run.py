"""`t2r run`: one packaged experiment, from data to report."""

import argparse
import functools
import importlib
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tensor2robot
from tensor2robot import config
from tensor2robot._internal import fs
from tensor2robot._internal.text import format_table
from tensor2robot.bin.results import claim_experiment
from tensor2robot.errors import ConfigError, did_you_mean
from tensor2robot.research import EXPERIMENTS

_FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        help="the experiment, or your own .gin file (meta_learning/experiments/README.md); leave "
        "it out to list the experiments",
    )
    parser.add_argument("--out", metavar="DIR", help="default: runs/NAME")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    config.add_gin_arguments(parser)


def run(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    if args.name is None:
        width = max(map(len, EXPERIMENTS)) + 2
        print("\n".join(f"{name:<{width}}{text}" for name, (_, text) in EXPERIMENTS.items()))
        return
    if not 0 <= args.seed < 2**32:
        raise ConfigError(f"--seed: expected 0 or more and below 2**32, found {args.seed}")
    found = find_experiment(args.name)
    config.parse_gin_config([found.gin_file, *args.gin_configs], args.gin_bindings)
    out = Path(local_folder(args.out or f"runs/{found.name}"))
    claim_experiment(out, found.name, args.seed)
    metrics = found.run(out, args.seed)
    report = {
        "experiment": found.name,
        "seed": args.seed,
        "seconds": round(time.perf_counter() - start, 1),
        "versions": _list_versions(),
        "metrics": metrics,
    }
    fs.write_json(out / "report.json", report, _FORMAT_VERSION)
    print(_format_metrics(metrics))
    print(f"\nDone in {report['seconds']:.0f} s. The report is in {out}")


class Experiment(NamedTuple):
    """Something to run: given a folder and a seed, `run` returns the metrics."""

    name: str
    gin_file: str
    run: Callable[[Path, int], dict[str, Any]]


def find_experiment(typed: str) -> Experiment:
    """Imports a packaged experiment by its name, or the one that a user's gin file configures."""
    if fs.has_suffix(typed, ".gin"):
        from tensor2robot.meta_learning.experiments import run_imitation

        name = Path(path := fs.normalize(typed)).stem
        return Experiment(name, path, functools.partial(run_imitation, name=name))
    if (name := typed.lower().replace("-", "_")) not in EXPERIMENTS:
        raise ConfigError(
            f"Expected one of the experiments {list(EXPERIMENTS)}, found {typed!r}."
            + did_you_mean(name, EXPERIMENTS)
        )
    package = importlib.import_module(f"tensor2robot.research.{EXPERIMENTS[name][0]}")
    gin_file = Path(package.__path__[0]) / "configs" / f"{name}.gin"
    return Experiment(name, str(gin_file), getattr(package, f"run_{name}"))


def local_folder(typed: str) -> str:
    """The folder that `--out` names."""
    if fs.is_remote(typed):
        raise ConfigError(f"--out: expected a local folder, found {typed}")
    if fs.exists(folder := fs.normalize(typed)) and not fs.is_dir(folder):
        raise ConfigError(f"--out: expected a folder, found the file {folder}")
    return folder


def _list_versions() -> dict[str, str]:
    from importlib import metadata

    import tensorflow as tf

    found = {name: metadata.version(name) for name in ("keras", "numpy", "mujoco")}
    return {
        "tensor2robot": tensor2robot.__version__,
        "python": platform.python_version(),
        "tensorflow": tf.__version__,
        **found,
    }


def _format_metrics(metrics: dict[str, dict[str, Any]]) -> str:
    rows = [["metric", "mean", "± 95%", "n"]]
    for name, value in metrics.items():
        interval = "" if value["ci95"] is None else f"{value['ci95']:.4f}"
        rows.append([name, f"{value['mean']:.4f}", interval, str(value["n"])])
    return format_table(rows)
