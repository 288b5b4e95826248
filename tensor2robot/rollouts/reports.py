"""A run's results, with 95% intervals: as text, as files, and for TensorBoard."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensor2robot._internal.fs import write_json
from tensor2robot.errors import DataError
from tensor2robot.predictors.checks import check_finite

_Z = 1.959963984540054


def summarize(values: Iterable[Any]) -> dict[str, Any]:
    """Returns the `mean` of independent values, its 95% interval's half-width `ci95`, and `n`.

    Numbers get Student's interval, and `ci95` is None for a single one. Booleans get Wilson's,
    which is lopsided; `ci95` is its longer side, so that 20 successes of 20 is 1 ± 0.16.

    Raises:
      DataError: If there are none, or they are something else.
      NonFiniteError: If one is NaN or infinite.
    """
    array = np.asarray(list(values))
    if array.ndim != 1 or not array.size or array.dtype.kind not in "biuf":
        raise DataError(
            f"summarize: expected a list of numbers, found {array.dtype}{list(array.shape)}"
        )
    check_finite({"values": array}, "summarize's")
    n, mean = len(array), float(array.mean(dtype=np.float64))
    if array.dtype == bool:
        return summarize_rate(mean, n)
    if n == 1:
        return {"mean": mean, "ci95": None, "n": n}
    error = float(array.std(ddof=1, dtype=np.float64)) / math.sqrt(n)
    return {"mean": mean, "ci95": _student_quantile(n - 1) * error, "n": n}


def summarize_rate(rate: float, n: int) -> dict[str, Any]:
    """As `summarize` does for `n` booleans of that mean."""
    low, high = wilson_interval(rate, n)
    return {"mean": float(rate), "ci95": float(max(rate - low, high - rate)), "n": n}


def wilson_interval(rate: float, n: int) -> tuple[float, float]:
    """The ends of Wilson's 95% interval for a success rate over `n` trials."""
    pull = _Z**2 / n
    centre = (rate + pull / 2) / (1 + pull)
    half = math.sqrt(pull * (rate * (1 - rate) + pull / 4)) / (1 + pull)
    return max(0.0, centre - half), min(1.0, centre + half)


def describe_mean(summary: Mapping[str, Any]) -> str:
    """Returns the likes of `0.412 ± 0.03`."""
    interval = "" if summary["ci95"] is None else f" ± {summary['ci95']:.2g}"
    return f"{summary['mean']:.4g}{interval}"


def describe_rate(summary: Mapping[str, Any]) -> str:
    """Returns the likes of `90% (70% to 97%)`."""
    low, high = wilson_interval(summary["mean"], summary["n"])
    return f"{summary['mean']:.0%} ({low:.0%} to {high:.0%})"


def _student_quantile(degrees: int) -> float:
    """The 97.5th percentile of Student's t, by Fisher's series, to about 0.1%."""
    if degrees <= 2:  # Where the series is poor, there are closed forms.
        return math.tan(0.475 * math.pi) if degrees == 1 else 0.95 * math.sqrt(2 / (1 - 0.95**2))
    terms = [
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    ]
    return sum(term / degrees**power for power, term in enumerate(terms))


FORMAT_VERSION = 1


def describe_metrics(metrics: Mapping[str, Any]) -> list[str]:
    """One line for each metric."""
    return [
        f"{name}: {(describe_rate if name.endswith('success') else describe_mean)(summary)}"
        for name, summary in metrics.items()
    ]


def write_report(path: str, report: Mapping[str, Any]) -> None:
    """Writes JSON, and the folders that it needs."""
    write_json(path, report, FORMAT_VERSION)


def write_summaries(folder: str, report: Mapping[str, Any]) -> None:
    """Writes each metric's mean as `<tag>/<metric>`."""
    import tensorflow as tf

    writer = tf.summary.create_file_writer(folder)
    with writer.as_default(step=report["global_step"]):
        for name, summary in report["metrics"].items():
            tf.summary.scalar(f"{report['tag']}/{name}", summary["mean"])
    writer.close()
