"""Our outer step's time at ten times the tasks, and at ten times the inner steps."""

import dataclasses
import statistics

from benchmarks.meta import measure
from benchmarks.meta.workloads import WORKLOADS


def run(quick: bool = False) -> dict[str, dict[str, float]]:
    results = {}
    for name, tasks in (("sinusoid", 25), ("pose", 4)):
        work = dataclasses.replace(WORKLOADS[name], tasks=tasks)
        sizes = {
            f"{tasks} tasks, 1 step (ms)": work,
            f"{10 * tasks} tasks, 1 step (ms)": dataclasses.replace(work, tasks=10 * tasks),
            f"{tasks} tasks, 10 steps (ms)": dataclasses.replace(work, inner_steps=10),
        }
        seconds, rounds = (0.1, 1) if quick else (3.0, 3)
        times = [
            {k: measure("t2r", w, seconds)["ms"] for k, w in sizes.items()} for _ in range(rounds)
        ]
        results[f"{name}_scaling"] = {k: statistics.median(t[k] for t in times) for k in sizes}
    return results
