"""Checks a converted export against the TensorFlow functions that it came from."""

from collections.abc import Mapping

import numpy as np

from tensor2robot.errors import ExportError, T2RError
from tensor2robot.export.array_spec import Arrays, made_up_batch
from tensor2robot.export.manifest import ACT, ADAPT, SERVING, SYSTEM
from tensor2robot.export.runtime import CannotAdaptError, Export, Runtime, state_of
from tensor2robot.export.systems import solved

TOLERANCE = 1e-4


def verify(runtime: Runtime, export: Export) -> None:
    """Raises unless `runtime` predicts, and adapts if it can, as the signatures do."""
    name, manifest = ACT if runtime.state else SERVING, export.manifest
    try:
        for size in (1, 2):
            inputs = made_up_batch(manifest.graph_inputs(name), size, seed=size) | runtime.state
            if problem := difference(_steady(export, name, inputs), runtime.run(name, inputs)):
                hint = " No sample may depend on the others in its batch." * (size > 1)
                raise ExportError(f"{name} {problem}.{hint}")
    except T2RError as error:
        raise ExportError(
            f"The converted model is unsound, so none was written: {error}"
        ) from error
    try:
        for size in (1, 5) if manifest.learner else ():
            _verify_adapting(runtime, export, size)
    except T2RError as error:
        raise CannotAdaptError(f"The converted model does not adapt soundly: {error}") from error


def _verify_adapting(runtime: Runtime, export: Export, size: int) -> None:
    samples = made_up_batch(export.manifest.graph_inputs(ADAPT), size, seed=size)
    batch = made_up_batch(export.manifest.graph_inputs(ACT), 2, seed=2)
    expected, found = export.signatures[ADAPT].run(samples), runtime.run(ADAPT, samples)
    # A solve magnifies rounding, so the systems are compared before it, and only one is solved.
    systems = {key: expected[key] for key in found if key.startswith(SYSTEM)}
    problem = difference(systems, found) or difference(
        _steady(export, ACT, batch | state_of(expected)),
        runtime.run(ACT, batch | state_of(solved(found | systems))),
    )
    if problem:
        raise ExportError(f"{ADAPT} {problem}.")


def _steady(export: Export, name: str, inputs: Arrays) -> Arrays:
    """TensorFlow's outputs, but for those that are random."""
    first, again = (export.signatures[name].run(inputs) for _ in range(2))
    return {key: value for key, value in first.items() if np.array_equal(value, again[key])}


def difference(expected: Arrays, found: Mapping[str, np.ndarray]) -> str | None:
    """How `found` departs from TensorFlow's outputs, if it does. It reads on from a name."""
    for key, value in expected.items():
        if key not in found:
            return f"has no output {key!r}"
        if problem := _mismatch(value, found[key]):
            return f"gives another {key!r} than TensorFlow does: {problem}"
    return None


def _mismatch(expected: np.ndarray, found: np.ndarray) -> str | None:
    if expected.shape != found.shape:
        return f"expected the shape {expected.shape}, found {found.shape}"
    if expected.dtype.kind != "f":
        return None if np.array_equal(expected, found) else f"expected {expected}, found {found}"
    limit = TOLERANCE * max(1.0, np.abs(expected).max(initial=0))
    gap = np.abs(expected - found).max(initial=0)
    return None if gap <= limit else f"expected a difference up to {limit:.2g}, found {gap:.2g}"
