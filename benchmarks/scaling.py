"""Each learner's outer step at ten times the tasks, the demonstrations and the inner steps."""

import dataclasses

from benchmarks.meta import measure
from benchmarks.meta.workloads import WORKLOADS, Workload

_BASE = Workload(8, 32, (34,), 2, 128, 4, queries=32)
_STEPPING = ("maml", "first_order", "anil", "meta_sgd", "maml++", "reptile", "learned_loss")
_SOLVING = ("ridge", "kernel", "nearest_neighbor")


def run(quick: bool = False) -> dict[str, dict[str, float]]:
    cases = {}
    for method in (*_STEPPING, *_SOLVING):
        base = dataclasses.replace(_BASE, method=method)
        cases[method] = {
            "base": base,
            "10× tasks": dataclasses.replace(base, tasks=10 * base.tasks),
            "10× demonstrations": dataclasses.replace(base, samples=10 * base.samples),
        }
        if method in _STEPPING:
            cases[method]["10× inner steps"] = dataclasses.replace(base, inner_steps=10)
    deep = dataclasses.replace(WORKLOADS["omniglot"], tasks=4, inner_steps=2 if quick else 50)
    for samples in (5, 50):
        kept = dataclasses.replace(deep, samples=samples)
        cases[f"omniglot_50_steps_of_{samples}"] = {
            "kept": kept,
            "recomputed": dataclasses.replace(kept, recomputes=True),
        }
    return {
        f"{name}_scaling": {
            f"{size}: {key}": value
            for size, work in sizes.items()
            for key, value in measure("t2r", work, 0.1 if quick else 1.0).items()
        }
        for name, sizes in cases.items()
    }
