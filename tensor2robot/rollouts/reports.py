"""A run's results: as text, as files, and for TensorBoard."""

from collections.abc import Mapping
from typing import Any

from tensor2robot._internal.fs import write_json
from tensor2robot.rollouts.statistics import describe_mean, describe_rate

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
