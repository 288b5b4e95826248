"""`t2r run`: one packaged experiment, from data to report."""

import argparse
import importlib
import importlib.metadata
import platform
import time
from pathlib import Path
from typing import Any

import tensor2robot
from tensor2robot import _files
from tensor2robot.bin import config
from tensor2robot.errors import ConfigError, did_you_mean

_FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="the experiment; leave it out to list them")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/NAME")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    config.add_gin_arguments(parser)


def run(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    experiments = importlib.import_module("tensor2robot.research").EXPERIMENTS
    if args.name is None:
        print("\n".join(f"{name:<16}{summary}" for name, (_, summary) in experiments.items()))
        return
    if args.name not in experiments:
        raise ConfigError(
            f"Expected one of the experiments {list(experiments)}, found {args.name!r}."
            + did_you_mean(args.name, experiments)
        )
    if args.seed < 0:
        raise ConfigError(f"--seed: expected 0 or more, found {args.seed}")
    package = importlib.import_module(f"tensor2robot.research.{experiments[args.name][0]}")
    defaults = Path(str(package.__file__)).parent / "configs" / f"{args.name}.gin"
    config.parse_gin_config([defaults, *args.gin_configs], args.gin_bindings)
    out = args.out or Path("runs", args.name)
    _claim(out, args.name, args.seed)
    metrics = getattr(package, f"run_{args.name}")(out, args.seed)
    report = {
        "experiment": args.name,
        "seed": args.seed,
        "seconds": round(time.perf_counter() - start, 1),
        "versions": _versions(),
        "metrics": metrics,
    }
    _files.write_json(out / "report.json", report, _FORMAT_VERSION)
    print(_table(metrics))
    print(f"\nDone in {report['seconds']:.0f} s. The report and its picture are in {out}")


def _claim(out: Path, name: str, seed: int) -> None:
    """A run resumes from what `out` holds, which is right only if its settings are the same."""
    import gin

    bindings = [line for line in gin.config_str(10**6).splitlines() if line[:1] not in ("", "#")]
    settings = [f"experiment {name}", f"seed {seed}", *bindings]
    path = out / "settings.json"
    if not path.exists():
        out.mkdir(parents=True, exist_ok=True)
    elif any(child != path for child in out.iterdir()):
        before = _files.read_json(path, ConfigError, _FORMAT_VERSION).get("settings", [])
        if changed := [s for s in settings + before if (s in settings) != (s in before)]:
            raise ConfigError(
                f"{out} holds a run with other settings (they differ in: {changed[0]}). "
                "Choose another --out, or delete that folder."
            )
    _files.write_json(path, {"settings": settings}, _FORMAT_VERSION)


def _versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("keras", "numpy", "mujoco")}
    return {
        "tensor2robot": tensor2robot.__version__,
        "python": platform.python_version(),
        "tensorflow": importlib.import_module("tensorflow").__version__,
        **found,
    }


def _table(metrics: dict[str, dict[str, Any]]) -> str:
    width = max(map(len, metrics))
    rows = [f"{'metric':<{width}}  {'mean':>8}  {'± 95%':>8}  {'n':>6}"]
    for name, value in metrics.items():
        interval = "" if value["ci95"] is None else f"{value['ci95']:.4f}"
        rows.append(f"{name:<{width}}  {value['mean']:>8.4f}  {interval:>8}  {value['n']:>6}")
    return "\n".join(rows)
