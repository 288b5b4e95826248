"""Takes an export format through everything that the rest of the package will ask of it."""

import concurrent.futures
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tensor2robot.errors import ExportError
from tensor2robot.export import export_model, formats, signatures
from tensor2robot.export.array_spec import Arrays, made_up_batch, rows_of
from tensor2robot.export.manifest import SERVING
from tensor2robot.export.verification import difference
from tensor2robot.meta_learning import KernelLearner, TaskModel
from tensor2robot.models import GeneralRegressionModel
from tensor2robot.predictors import AbstractPredictor, load_predictor

_STEP = 7


def check_export_format(format: object) -> None:
    """Checks that a format holds a small policy and a saved task, with TensorFlow's answers.

    The policy must take batches of any size, from several threads, and must not load as another
    policy once its file is damaged. A format that declares `ADAPTS` must also hold a model that
    adapts, and a task that can be taught further.

    Args:
      format: A name or a `module:attribute`, as for `export_model`, or the module or class itself.

    Raises:
      AssertionError: If the format breaks one of these rules. Other errors are raised as they are.
    """
    chosen = formats.get(format) if isinstance(format, str) else formats.register(format)
    with tempfile.TemporaryDirectory() as folder:
        _check_policy(chosen, Path(folder))
        _check_task(chosen, Path(folder))


def _check_policy(format: formats.Format, folder: Path) -> None:
    features = {"arm/joint:0": {"shape": [3]}, "image": {"shape": [8, 8, 3], "data_format": "png"}}
    model = GeneralRegressionModel(features, {"action": {"shape": [2]}}, [4], [2])
    version = export_model(model, None, folder / "policy", format.name, global_step=_STEP)
    predictor, manifest = load_predictor(folder / "policy"), signatures.manifest_of(model, _STEP)
    if predictor.manifest != manifest:
        raise AssertionError(f"Expected the manifest {manifest}, found {predictor.manifest}")
    batch = made_up_batch(manifest.inputs(SERVING), 3, seed=3)
    expected = signatures.serving_signature(model).run(batch)
    for size in (0, 1, 3):
        found = predictor.predict(_rows(batch, slice(size)))
        _compare_answers(_rows(expected, slice(size)), found, f"A batch of {size}")
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        answers = pool.map(predictor.predict, rows_of(batch) * 10)
        for row, found in zip(rows_of(expected) * 10, answers, strict=True):
            _compare_answers(row, found, "A call among those of other threads")

    file = Path(version, format.module.FILENAME)
    if suffix := getattr(format.module, "SUFFIX", None):
        file = file.rename(folder / f"alone{suffix}")
        _compare_answers(expected, load_predictor(file).predict(batch), "The file alone")
    data = file.read_bytes()
    middle = len(data) // 2
    flipped = data[:middle] + bytes([data[middle] ^ 0x40]) + data[middle + 1 :]
    for what, damaged in {"cut short": data[:middle], "changed in one bit": flipped}.items():
        file.write_bytes(damaged)
        try:
            load_predictor(file if suffix else version)
        except ExportError:
            continue
        raise AssertionError(f"A file that is {what} loads. Keep a checksum, as Bundle does.")


def _check_task(format: formats.Format, folder: Path) -> None:
    base = GeneralRegressionModel({"x": {"shape": [3]}}, {"y": {"shape": [2]}}, [4])
    model = TaskModel(base, KernelLearner(embedding_size=4))
    original = load_predictor(export_model(model, None, folder / "learner", formats.SAVED_MODEL))
    x, y, asked = np.split(np.random.default_rng(0).normal(size=(9, 8)), [3, 5], axis=1)
    first, more = (({"x": x[rows]}, {"y": y[rows]}) for rows in (slice(4), slice(4, None)))

    def same(expected: AbstractPredictor, found: AbstractPredictor, what: str) -> None:
        _compare_answers(expected.predict({"x": asked}), found.predict({"x": asked}), what)

    task, whole = original.adapt(*first), original.adapt({"x": x}, {"y": y})
    frozen = load_predictor(task.save(folder / "frozen", format.name))
    same(task, frozen, "A saved task")
    if format.adapts:
        learner = load_predictor(original.save(folder / "converted", format.name))
        same(original.adapt(), learner.adapt(), "Adapting to no samples")
        task = learner.adapt(*first)
    kept = load_predictor(task.save(folder / "kept", format.name, keep_demonstrations=True))
    same(task, kept, "A task that was saved with its demonstrations")
    again = kept if format.adapts else original.adapt_to_demonstrations(kept.demonstrations)
    same(whole, again.add(*more), "A saved task that was taught further")


def _rows(batch: Arrays, rows: slice) -> Arrays:
    return {key: value[rows] for key, value in batch.items()}


def _compare_answers(expected: Arrays, found: Mapping[str, np.ndarray], what: str) -> None:
    if problem := difference(expected, found):
        raise AssertionError(f"{what} {problem}")
