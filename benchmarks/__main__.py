"""Runs the benchmarks one after another, and writes `{workload: {name: figure}}` as JSON."""

import argparse
import importlib
import json
from pathlib import Path

import tensor2robot

SUITES = (
    "meta",
    "gpu",
    "scaling",
    "data",
    "passes",
    "tasks",
    "training",
    "robot",
    "teaching",
    "cameras",
    "serving",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {SUITES}; default: all")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--peers", default=".venv-bench/bin/python", help="has JAX and PyTorch")
    parser.add_argument("--workloads", nargs="+", default=(), help="of the suites meta and gpu")
    parser.add_argument("--quick", action="store_true", help="only check that it all runs")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"expected suites among {SUITES}, found {sorted(unknown)}")

    tensor2robot.configure_tensorflow()  # As `t2r` does. The suites' own processes inherit it.
    results: dict[str, dict[str, float]] = {}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for suite in args.suites or SUITES:
        options = (
            {"peers": args.peers, "workloads": args.workloads} if suite in ("meta", "gpu") else {}
        )
        found = importlib.import_module(f"benchmarks.{suite}").run(args.quick, **options)
        for workload, figures in found.items():
            rows = "".join(f"\n  {name:<44}{value:>12.4g}" for name, value in figures.items())
            print(f"{workload}{rows}", flush=True)
        results |= found
        args.out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
