"""Quantises a policy for LiteRT, and measures on the user's episodes what that changes."""

import dataclasses
import functools
import itertools
import os
import tempfile
import time

import numpy as np

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ConfigError, DataError, ExportError, SpecError, check_choice
from tensor2robot.export import formats
from tensor2robot.export.arrays import Arrays, rows_of
from tensor2robot.export.manifest import ACT, FEATURES, Manifest, under
from tensor2robot.export.reading import check_nothing_is_lost
from tensor2robot.export.runtime import Export
from tensor2robot.export.writing import publish, write_export
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.demonstrations import Episodes, read_episodes
from tensor2robot.predictors.local import VersionedPredictor
from tensor2robot.predictors.samples import prepare_samples
from tensor2robot.predictors.snapshot import Snapshot, find_predictions
from tensor2robot.specs.keys import NOVELTY
from tensor2robot.specs.motion import align

_MAX_EPISODES, _MAX_SAMPLES = 50, 500


@dataclasses.dataclass(frozen=True)
class QuantizationReport:
    """What quantising changed. Each pair is (float32, quantised).

    Args:
      path: What was written.
      precision: "float16" or "int8".
      activations: Whether activations were quantised, as well as weights.
      num_samples: How many samples it was measured on.
      size_bytes: The files' sizes.
      milliseconds: The median time for one sample, on the machine that quantised.
      largest_change: For each output, in its own units.
      relative_change: For each output, as a fraction of its range over the samples.
    """

    path: str
    precision: str
    activations: bool
    num_samples: int
    size_bytes: tuple[int, int]
    milliseconds: tuple[float, float]
    largest_change: dict[str, float]
    relative_change: dict[str, float]

    def __str__(self) -> str:
        what = "weights and activations" if self.activations else "weights"
        lines = [
            f"Quantised {what} to {self.precision}, and compared on {self.num_samples} samples",
            "size: {:,} to {:,} bytes".format(*self.size_bytes),
            "time for one sample, on this machine: {:.3g} to {:.3g} ms".format(*self.milliseconds),
        ]
        for key, change in self.largest_change.items():
            share = self.relative_change[key]
            lines.append(f"{key}: changes by up to {change:.3g}, or {share:.2%} of its range")
        return "\n  ".join(lines)


def quantize(
    predictor: AbstractPredictor,
    path: PathLike,
    episodes: Episodes,
    precision: str = "int8",
    tolerance: float = 0.05,
    task: str | None = None,
    overwrite: bool = False,
) -> QuantizationReport:
    """Writes a smaller LiteRT policy, unless its outputs on your episodes change too much.

    "int8" first quantises weights and activations, calibrated on every second sample. If that is
    past the tolerance, or the policy has `novelty`, it quantises the weights alone.

    Args:
      predictor: A SavedModel's or a checkpoint's predictor. Adapt it first if its model adapts.
      path: A `.tflite` file, or a folder that gains a version.
      episodes: As for `adapt_to_episodes`, but they need no labels, and may be of many tasks. Up
        to 500 samples are taken, evenly, from the first 50 episodes.
      precision: "float16" or "int8".
      tolerance: The most that any number of any output may change, as a fraction of its range
        over the samples.
      task: Which task's episodes to use. None: all.
      overwrite: Whether to discard demonstrations that the file at `path` has.

    Returns:
      The change in size, speed and outputs.

    Raises:
      ConfigError: If an argument is not usable.
      DataError: If the episodes cannot be read, or there are none.
      ExportError: If the change is past `tolerance`, or the predictor cannot be converted.
    """
    check_choice("precision", precision, ("float16", "int8"))
    if not tolerance >= 0:
        raise ConfigError(f"tolerance: expected 0 or more, found {tolerance}")
    litert = formats.choose(formats.LITERT, path)
    if not overwrite:
        check_nothing_is_lost(path)
    snapshot = _source(predictor)
    export, samples = _export(snapshot), _samples(snapshot, episodes, task)
    with tempfile.TemporaryDirectory() as folder:
        before = Snapshot.load(write_export(os.path.join(folder, "float.tflite"), litert, export))
        random = np.random.default_rng(0)
        rows = [before.to_graph_inputs(before.read.add_noise(row, random)) for row in samples]
        expected, time_before = _measure(before, rows)
        # Quantised activations are clipped to the calibrated range, where nothing looks novel.
        calibrates = precision == "int8" and not before.state and NOVELTY not in expected
        for calibration in [rows[::2], []] if calibrates else [[]]:
            file = os.path.join(folder, "quantized.tflite")
            options = {"precision": precision, "calibration": calibration}
            try:
                litert.module.write(file, dataclasses.replace(export, options=options))
                found, time_after = _measure(Snapshot.load(file), rows)
            except (ExportError, SpecError):
                if not calibration:
                    raise
                continue
            gaps = _measure_gaps(expected, found, snapshot.manifest)
            report = QuantizationReport(
                "",
                precision,
                bool(calibration),
                len(rows),
                (fs.size(before.path), fs.size(file)),
                (time_before, time_after),
                {key: float(gap.max()) for key, gap in gaps.items()},
                {k: float((gap / _ranges(k, expected[k])).max()) for k, gap in gaps.items()},
            )
            if all(change <= tolerance for change in report.relative_change.values()):
                saved = publish(path, litert, functools.partial(fs.copy, file))
                return dataclasses.replace(report, path=saved)
    advice = 'Try precision="float16", or raise' if precision == "int8" else "Raise"
    raise ExportError(
        f"{report}\nExpected changes of up to {tolerance:.2%}, so nothing was written. {advice} "
        "the tolerance."
    )


def _source(predictor: AbstractPredictor) -> Snapshot:
    snapshot = predictor.snapshot if isinstance(predictor, VersionedPredictor) else None
    if snapshot is None or snapshot.runtime.signatures is None:
        raise ExportError("Quantising starts from load_predictor of a SavedModel or a checkpoint")
    if snapshot.manifest.lacks_task:
        raise ExportError(
            f"{snapshot.path} holds a model that adapts, and only one task's policy can be "
            "quantised. Adapt it first, or run t2r adapt with --quantize."
        )
    return snapshot


def _export(snapshot: Snapshot) -> Export:
    """A state that grows stays in float32, since its large entries cancel one another."""
    export = snapshot.to_export({})
    act = (snapshot.runtime.signatures or {}).get(ACT)
    if act and not all(act.inputs[key].shape.is_fully_defined() for key in snapshot.state):
        return Export({ACT: act}, export.manifest, snapshot.state)
    return export


def _samples(snapshot: Snapshot, episodes: Episodes, task: str | None) -> list[Arrays]:
    manifest = dataclasses.replace(
        snapshot.manifest,
        adapts_with_labels=False,
        max_samples=_MAX_SAMPLES,
        description=snapshot.manifest.task_description,
    )
    found = read_episodes(episodes, manifest, task)
    wanted = (episode for episode in found if task is None or episode.task == str(task))
    demonstrations = list(itertools.islice(wanted, _MAX_EPISODES))
    total = sum(demonstration.num_steps for demonstration in demonstrations)
    if total < 2:
        raise DataError(f"Expected 2 or more samples to calibrate on, found {total}")
    return rows_of(under(FEATURES, prepare_samples(demonstrations, manifest)[0]))


def _measure(snapshot: Snapshot, rows: list[Arrays]) -> tuple[Arrays, float]:
    """Every row's numeric outputs, in float64, and the median milliseconds of a call."""
    run = snapshot.runtime.bind(snapshot.runtime.signature_names[0], snapshot.state)
    outputs, times = [], []
    for row in rows:
        start = time.perf_counter()
        outputs.append(run(row))
        times.append(time.perf_counter() - start)
    keys = [key for key in sorted(outputs[0]) if outputs[0][key].dtype.kind in "biuf"]
    flat = {
        key: np.concatenate([np.atleast_2d(output[key]) for output in outputs], dtype=np.float64)
        for key in keys
    }
    return flat, 1e3 * float(np.median(times))


def _measure_gaps(expected: Arrays, found: Arrays, manifest: Manifest) -> Arrays:
    """How far each number moved. Another spelling of the same pose is no change."""
    found, labels = dict(found), manifest.vectors[1]
    for label, spec in labels.items():
        parts = manifest.task_description.parts.get(str(spec.name), ())
        for key in find_predictions(expected, label, len(labels)):
            if expected[key].shape[-1:] == spec.shape:
                found[key] = align(found[key], expected[key], parts)
    return {key: np.abs(found[key] - value) for key, value in expected.items()}


def _ranges(key: str, values: np.ndarray) -> np.ndarray:
    """The range of each number on the last axis. One that never moves is judged by its size."""
    rows = values.reshape(-1, values.shape[-1])
    least = 1.0 if key == NOVELTY else np.maximum(0.01 * np.abs(rows).max(0), 1e-6)
    return np.maximum(np.ptp(rows, axis=0), least)
