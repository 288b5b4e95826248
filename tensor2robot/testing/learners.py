"""Takes a learner through everything that the rest of the package will ask of it."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensor2robot.export import export_model
from tensor2robot.meta_learning import InnerLoop, Learner, MAMLModel, TaskModel
from tensor2robot.models import GeneralRegressionModel
from tensor2robot.predictors import load_predictor
from tensor2robot.specs import keys
from tensor2robot.testing.conformance import check_model

_TOLERANCE = 1e-4

Arrays = dict[str, np.ndarray]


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
    _assert_same(
        expected,
        task.predict(asked),
        f"Teaching {path} in two parts gives another answer than the model",
    )
    with load_predictor(task.save(task_path)) as saved:
        _assert_same(
            expected, saved.predict(asked), f"The task saved from {path} gives another answer"
        )
