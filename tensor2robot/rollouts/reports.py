"""A run's results: as text, as files, and for TensorBoard."""

import os
from collections.abc import Mapping
from typing import Any

from tensor2robot._files import write_json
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
    if "://" not in path:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    write_json(path, report, FORMAT_VERSION)


def write_video(path: str, gif: bytes) -> None:
    """Writes a GIF beside a report."""
    open_file: Any = open
    if "://" in path:
        import tensorflow as tf  # Only here, so that scoring a LiteRT file starts at once.

        open_file = tf.io.gfile.GFile
    with open_file(path, "wb") as file:
        file.write(gif)


def write_summaries(folder: str, report: Mapping[str, Any]) -> None:
    """Writes each metric's mean as `<tag>/<metric>`."""
    import tensorflow as tf

    writer = tf.summary.create_file_writer(folder)
    with writer.as_default(step=report["global_step"]):
        for name, summary in report["metrics"].items():
            tf.summary.scalar(f"{report['tag']}/{name}", summary["mean"])
    writer.close()
