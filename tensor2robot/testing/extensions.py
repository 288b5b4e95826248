"""Checks for your own decoders, learners, importers and export formats."""

import concurrent.futures
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot._internal.fs import PathLike
from tensor2robot.data import load_episodes, pictures
from tensor2robot.data.arrays import load_samples
from tensor2robot.data.importers import Episode, import_episodes, registry
from tensor2robot.data.importers.episode import Importer, Notes, check_episodes, value_of
from tensor2robot.data.importers.importing import local_paths
from tensor2robot.data.sidecars import read_sidecar
from tensor2robot.errors import ConfigError, ExportError, T2RError
from tensor2robot.export import export_model, formats, signatures
from tensor2robot.export.arrays import Arrays, made_up_batch, rows_of
from tensor2robot.export.manifest import SERVING
from tensor2robot.export.writing import difference
from tensor2robot.layers import ActionDecoder
from tensor2robot.meta_learning import InnerLoop, KernelLearner, Learner, MAMLModel, TaskModel
from tensor2robot.models import GeneralRegressionModel
from tensor2robot.predictors import AbstractPredictor, load_predictor
from tensor2robot.randomness import seed_scope
from tensor2robot.specs import keys
from tensor2robot.specs.array_spec import to_array
from tensor2robot.testing.conformance import check_model

_SIZE, _WIDTH = 3, 4


def check_decoder(
    create_decoder: Callable[..., ActionDecoder], engine: str = "default", litert: bool = True
) -> None:
    """Checks that a decoder keeps the contract of `ActionDecoder`, and reaches a robot.

    It checks shapes, that no call is remembered, that samples do not affect each other, and that
    every variable learns. Then a `GeneralRegressionModel` with it goes through `check_model`.

    Args:
      create_decoder: Called with `output_size=`. A class with no other required argument will do.
      engine: "default" or "estimator".
      litert: Whether that model must also convert to LiteRT.
    """
    if isinstance(create_decoder, ActionDecoder):
        raise ConfigError(
            "check_decoder makes several decoders: expected a class or a function, found an "
            f"instance. Pass {type(create_decoder).__name__}, or a functools.partial of it."
        )
    for leading in ((5,), (2, 5)):
        _check_contract(create_decoder(output_size=_SIZE), leading)

    def create_model() -> GeneralRegressionModel:
        features, labels = {"state": {"shape": [_WIDTH]}}, {"action": {"shape": [_SIZE]}}
        return GeneralRegressionModel(features, labels, [_WIDTH], action_decoder=create_decoder)

    with tempfile.TemporaryDirectory() as folder:
        check_model(create_model, engine)
        if litert:
            export_model(create_model(), None, os.path.join(folder, "policy.tflite"))


def _check_contract(decoder: ActionDecoder, leading: tuple[int, ...]) -> None:
    name, random = type(decoder).__name__, np.random.default_rng(0)
    features, labels, noise = (
        tf.constant(random.uniform(-1, 1, (*leading, size)), tf.float32)
        for size in (_WIDTH, _SIZE, decoder.noise_size)
    )

    def expect(is_true: object, rule: str) -> None:
        if not is_true:
            raise AssertionError(f"{name}, on a batch of shape {list(leading)}: {rule}")

    def results(params: tf.Tensor, rows: slice = slice(None)) -> dict[str, np.ndarray]:
        found = {"action": decoder.action(params), "sample": decoder.sample(params, noise[rows])}
        if decoder.has_entry_losses:
            found["entry_losses"] = decoder.entry_losses(params, labels[rows])
        found["loss"] = decoder.loss(params, labels[rows])
        return {method: np.asarray(value) for method, value in found.items()}

    params = decoder(features, training=False)
    first = results(params)
    alone = results(decoder(features[1:2], training=False), slice(1, 2))
    repeats = [results(params), results(decoder(features, training=False))]
    for method, value in first.items():
        shape = () if method == "loss" else tuple(labels.shape)
        expect(value.shape == shape, f"{method} must have the shape {shape}, found {value.shape}")
        expect(np.isfinite(value).all(), f"{method} must be finite")
        is_repeatable = all(np.array_equal(value, again[method]) for again in repeats)
        expect(is_repeatable, f"{method} must draw nothing at random, and remember no call")
        is_separate = method == "loss" or np.allclose(value[1:2], alone[method], 1e-4, 1e-4)
        expect(is_separate, f"a sample's {method} must not depend on the others in its batch")
    twice = decoder.loss(tf.concat([params, params], 0), tf.concat([labels, labels], 0))
    expect(np.isclose(twice, first["loss"], 1e-4, 1e-5), "loss must be a mean over the batch")
    if decoder.noise_size:
        is_moved = not np.allclose(first["sample"], decoder.sample(params, -noise))
        expect(is_moved, "sample must depend on its noise, or noise_size be 0")

    losses = []
    for _ in range(2):
        with tf.GradientTape() as tape, seed_scope(0):
            tape.watch(features)
            losses.append(decoder.loss(decoder(features, training=True), labels))
    expect(losses[0] == losses[1], "training must take its seeds from randomness.next_seed")
    variables = decoder.trainable_variables
    sources = ["the features", *(f"the variable {v.name} {tuple(v.shape)}" for v in variables)]
    gradients = tape.gradient(losses[1], [features, *variables])
    for source, gradient in zip(sources, gradients, strict=True):
        is_sound = gradient is not None and np.any(gradient) and np.isfinite(gradient).all()
        expect(is_sound, f"loss must have a finite gradient other than zero for {source}")


_TOLERANCE = 1e-4


def check_learner(
    create_learner: Callable[[], Learner | InnerLoop],
    engine: str = "default",
    formats: Sequence[str] = ("savedmodel", "litert"),
) -> None:
    """Checks that a learner trains, exports, adapts and saves, on a small base model.

    Beside what `check_model` does, it checks that the demonstrations change the answer, that
    padding and other queries do not, and that no demonstrations, one, or copies of one give finite
    answers.

    Args:
      create_learner: Returns a new `Learner` or `InnerLoop` each time. Its class will often do.
      engine: "default" or "estimator".
      formats: Those that it must adapt in, and save a task in, with the model's own answers.
    """

    def create_model() -> TaskModel:
        base = GeneralRegressionModel({"x": {"shape": [3]}}, {"y": {"shape": [2]}}, [4], (), "tanh")
        learner = create_learner()
        if isinstance(learner, InnerLoop):
            return MAMLModel(base, inner_loop=learner)
        return TaskModel(base, learner)

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        check_model(create_model, engine, folder=folder)
        model = create_model()
        paths = {name: export_model(model, folder / "run", folder / name, name) for name in formats}
        _check_tasks(model)
        for name, path in paths.items():
            _check_export(model, path, folder / f"{name}_task")


def _samples(count: int, seed: int) -> tuple[Arrays, Arrays]:
    x, y = np.split(np.random.default_rng(seed).normal(size=(count, 5)).astype("float32"), [3], 1)
    return {"x": x}, {"y": y}


def _answer(model: TaskModel, demos: tuple[Arrays, Arrays], asked: Arrays) -> Arrays:
    outputs = model.act_fn(model.adapt_fn(*demos), asked)
    return {key: np.asarray(value) for key, value in outputs.items()}


def _assert_same(expected: Mapping[str, Any], found: Mapping[str, Any], rule: str) -> None:
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, _TOLERANCE, _TOLERANCE, err_msg=rule)


def _check_tasks(model: TaskModel) -> None:
    demos, (asked, _) = _samples(6, 0), _samples(4, 1)
    answer = _answer(model, demos, asked)
    if np.array_equal(answer["y"], _answer(model, _samples(6, 2), asked)["y"]):
        raise AssertionError("Other demonstrations give the very same answer")
    alone = _answer(model, demos, {"x": asked["x"][:1]})
    _assert_same(
        {k: v[:1] for k, v in answer.items()}, alone, "An answer depends on the other queries"
    )

    def pad(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([rows, np.nan * rows[:2]])[None]

    task = {
        f"{keys.CONDITION_FEATURES}/x": pad(demos[0]["x"]),
        f"{keys.CONDITION_LABELS}/y": pad(demos[1]["y"]),
        keys.CONDITION_MASK: np.arange(8)[None] < 6,
        f"{keys.INFERENCE_FEATURES}/x": asked["x"][None],
    }
    whole = model.predict_fn(task)[f"{keys.ADAPTED_OUTPUT}/y"][0]
    _assert_same(
        {"y": whole}, answer, "A padded task gives another answer than adapting and acting"
    )

    for rows in ([], [0], [0] * 5):
        few = {"x": demos[0]["x"][rows]}, {"y": demos[1]["y"][rows]}
        if not all(np.isfinite(value).all() for value in _answer(model, few, asked).values()):
            raise AssertionError(
                f"{len(rows)} copies of a sample give an answer that is not finite"
            )


def _check_export(model: TaskModel, path: str, task_path: Path) -> None:
    demos, (asked, _) = _samples(9, 3), _samples(4, 4)
    expected = _answer(model, demos, asked)
    sides = demos if model.adapts_with_labels else demos[:1]
    first, rest = (
        [{key: value[rows] for key, value in side.items()} for side in sides]
        for rows in (slice(4), slice(4, None))
    )
    with load_predictor(path) as predictor:
        task = predictor.adapt(*first).add(*rest)
    found = task.predict(asked)
    if keys.NOVELTY in expected:  # A predictor measures its own unit.
        expected[keys.NOVELTY] = expected[keys.NOVELTY] * (
            found[keys.NOVELTY].max() / expected[keys.NOVELTY].max()
        )
    _assert_same(
        expected, found, f"Teaching {path} in two parts gives another answer than the model"
    )
    with load_predictor(task.save(task_path)) as saved:
        _assert_same(
            expected, saved.predict(asked), f"The task saved from {path} gives another answer"
        )


_Contents = list[tuple[str, dict[str, np.ndarray]]]


def check_importer(
    importer: str | Importer, source: PathLike, options: Mapping[str, Any] | None = None
) -> None:
    """Checks an importer on a small, whole data set, which it reads several times and copies.

    The importer must yield the same episodes each time, and they must come back from the records
    value for value. It must leave its source as it was, pass over the hidden files that macOS
    leaves in folders, and raise or yield nothing for a path that is not there.

    Args:
      importer: A name or a function, as `import_episodes` takes it.
      source: A file or folder with at least one episode.
      options: The importer's other arguments.

    Raises:
      AssertionError: If it breaks one of these rules.
      T2RError: If the data set cannot be imported at all.
    """
    function, options = registry.load(importer), dict(options or {})
    original = Path(str(local_paths(source))).absolute()
    with tempfile.TemporaryDirectory() as folder, Notes():
        copy = Path(folder, "source", original.parent.name, original.name)
        copy.parent.mkdir(parents=True)
        (shutil.copytree if original.is_dir() else shutil.copy)(original, copy)
        before = _files_under(copy.parent)

        def read() -> _Contents:
            return [_contents(episode) for episode in check_episodes(function(copy, **options))]

        expected = read()
        _require(bool(expected), "yields no episodes")
        _compare(expected, read(), "yields other episodes the second time")
        out = Path(folder, "out")
        import_episodes(function, copy, out, options=options, image_format="png", exact_floats=True)
        _compare(expected, list(_stored(out)), "yields what the records do not give back")
        _require(_files_under(copy.parent) == before, "changes its source")

        _add_hidden_files(copy)
        try:
            with_hidden = read()
        except Exception as error:
            raise AssertionError(
                f"The importer fails on files such as .DS_Store and ._x: {error}"
            ) from error
        _compare(expected, with_hidden, "takes files such as .DS_Store and ._x for data")
        try:
            found = list(function(Path(folder, "absent"), **options))
        except (T2RError, OSError):
            found = []
        _require(not found, "yields episodes for a path that does not exist")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(f"The importer {fault}")


def _files_under(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _add_hidden_files(source: Path) -> None:
    for path in list(_files_under(source.parent)):
        for name in (f"._{path.name}", ".DS_Store"):
            path.with_name(name).write_bytes(b"\0\5\26\7")


def _contents(episode: Episode) -> tuple[str, dict[str, np.ndarray]]:
    steps = {
        key: [_pixels(value_of(step)) for step in stream] for key, stream in episode.steps.items()
    }
    length = max(map(len, steps.values()), default=1)
    steps |= {key: [_pixels(value_of(value))] * length for key, value in episode.context.items()}
    return episode.task, {key: to_array(values) for key, values in steps.items()}


def _pixels(value: Any) -> Any:
    """Pictures in the form in which they are read back."""
    if isinstance(value, bytes) and pictures.peek_image(value):
        return pictures.decode_frame(value)
    is_pixels = getattr(value, "dtype", None) in (np.uint8, np.uint16)
    if is_pixels and pictures.has_picture_shape(value.shape):
        value = pictures.to_channels_last(value)
    return value.copy() if isinstance(value, np.ndarray) else value


def _stored(folder: Path) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    _, specs = read_sidecar(str(folder)) or ("", {})
    if any(spec.is_sequence for spec in specs.values()):
        return ((episode.task, episode.steps) for episode in load_episodes(folder))
    samples = load_samples(folder, specs)
    return (("", {key: value[None] for key, value in sample.steps.items()}) for sample in samples)


def _compare(expected: _Contents, found: _Contents, fault: str) -> None:
    _require(len(found) == len(expected), f"{fault}: {len(found)} episodes, not {len(expected)}")
    for number, ((task, steps), (other_task, others)) in enumerate(
        zip(expected, found, strict=True)
    ):
        where = f"{fault}: episode {number}"
        _require(task == other_task, f"{where} has the task {other_task!r}, not {task!r}")
        for key, values in steps.items():
            _require(key in others, f"{where} lacks {key!r}")
            is_same = values.size == others[key].size and np.array_equal(
                values.ravel(), others[key].ravel(), equal_nan=values.dtype.kind == "f"
            )
            _require(is_same, f"{where} differs in {key!r}")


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
