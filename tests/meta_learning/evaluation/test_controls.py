"""Scores cover every label, beside the controls that need no training."""

import contextlib

import numpy as np
import pytest

from tensor2robot.bin.evaluate import _parse_action_kinds
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.meta_learning.evaluation import evaluate_recorded_tasks
from tensor2robot.meta_learning.evaluation.baselines import Lookup, extrapolate, flatten_features
from tensor2robot.meta_learning.evaluation.report import describe_report
from tensor2robot.specs.description import Description
from tensor2robot.specs.window import EpisodeWindow
from tests.support.fakes import spec


class Tasks:
    """Two tasks of three episodes, in which `joints` runs 1, 2, 3, 4 and `gripper` stays at 2."""

    names = ("a", "b")

    def __init__(self, steps=4):
        self.time = np.arange(1.0, steps + 1)[:, None]

    def count(self, name):
        return 3

    def read(self, *_):
        labels = {"gripper": 2 + 0 * self.time, "joints": self.time.repeat(3, 1)}
        return [({"time": self.time}, labels)] * 3


class Zeros(contextlib.nullcontext):
    """Predicts zeros for some labels, whatever it is shown."""

    can_adapt, demonstrations, report = True, (), {}
    episode_window = model_path = global_step = None

    def __init__(self, **sizes):
        super().__init__(self)
        self.sizes = sizes or {"inference_output": 1, "gripper": 1, "joints": 3}

    def adapt(self, *_):
        return self

    def predict(self, features):
        return {key: np.zeros((len(features["time"]), n)) for key, n in self.sizes.items()}

    def get_feature_specification(self):
        return {"time": spec(1)}

    def get_label_specification(self):
        return {"gripper": spec(1), "joints": spec(3)}


def scores(predictor=None, tasks=None, **options):
    return evaluate_recorded_tasks(predictor or Zeros(), tasks or Tasks(), None, [1], **options)


def means(summaries):
    return {key: summary["mean"] for key, summary in summaries.items()}


def test_the_score_covers_every_label_and_gives_each_its_own():
    report = scores()
    assert report["labels"] == ["gripper", "joints"]
    assert report["metrics"]["adapted/1"]["mean"] == (4 + 3 * 7.5) / 4
    assert [own["adapted/1"]["mean"] for own in report["by_label"].values()] == [4, 7.5]
    assert "over gripper, joints" in describe_report(report)


def test_a_label_with_no_prediction_is_refused_until_told_which_to_score():
    with pytest.raises(ConfigError, match=r"each of the labels \['gripper', 'joints'\]"):
        scores(Zeros(inference_output=1))
    report = scores(Zeros(inference_output=1), label_key="gripper")
    assert (report["labels"], report["metrics"]["adapted/1"]["mean"]) == (["gripper"], 4)
    assert scores(output_key="joints")["labels"] == ["joints"]


def test_the_description_says_what_is_a_target_and_which_angles_are_one():
    predictor = Zeros()
    predictor.description = Description(
        parts={
            "joints": [{"size": 3, "kind": "angle", "control": "target"}],
            "gripper": [{"size": 1, "control": "change"}],
        }
    )
    gripper, joints = scores(predictor)["by_label"].values()
    assert joints["adapted/1"]["mean"] == pytest.approx((1 + 4 + 9 + (2 * np.pi - 4) ** 2) / 4)
    assert (gripper["still/0"]["mean"], joints["still/0"]["mean"]) == (4, 3 / 4)


def test_a_draw_that_diverges_is_counted_and_scored_as_not_adapting():
    class Diverging(Zeros):
        def adapt(self, *samples):
            if samples:
                raise DataError("Adapting diverged")
            return self

    report = scores(Diverging())
    assert report["diverged"] == 6 and report["gains"]["no_demos/1"]["mean"] == 0


def test_the_kind_of_action_is_never_guessed():
    report = scores(label_key="joints")
    assert means(report["controls"]["metrics"]) == pytest.approx(
        {
            "still_if_absolute/0": 3 / 4,
            "constant_velocity_if_absolute/0": 1 / 4,
            "still_if_relative/0": 7.5,
            "constant_velocity_if_relative/0": 1,
            "nearest_neighbor/1": 0,
            "plain_kernel/1": 0,
        },
        abs=1e-3,
    )
    assert report["gains"]["still_if_absolute/1"]["mean"] == 3 / 4 - 7.5
    text = describe_report(report)
    assert "--actions says which" in text and "WORSE than: still_if_absolute" in text


@pytest.mark.parametrize(
    ("flag", "gripper", "joints"),
    [
        ("Absolute", 0, 3 / 4),
        ("relative", 4, 7.5),
        ("gripper=absolute joints=relative,absolute,absolute", 0, (7.5 + 2 * 3 / 4) / 3),
    ],
)
def test_each_label_and_each_number_may_have_its_own_kind(flag, gripper, joints):
    report = scores(actions=_parse_action_kinds(flag.split()))
    assert [own["still/0"]["mean"] for own in report["by_label"].values()] == [gripper, joints]
    assert "_if_" not in describe_report(report)


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ("delta", "'absolute', 'relative'"),
        ({"joints": "absolute"}, "expected the labels"),
        (["absolute", "relative"], "one for each number"),
    ],
)
def test_kinds_that_do_not_fit_are_refused(actions, message):
    with pytest.raises(ConfigError, match=message):
        scores(actions=actions)


@pytest.mark.parametrize(
    ("control", "is_absolute", "expected"),
    [
        ("still", True, [[1, 1], [1, 1], [3, 3], [7, 7]]),
        ("constant_velocity", True, [[1, 1], [1, 1], [5, 7], [11, 15]]),
        ("still", False, [[0, 0]] * 4),
        ("constant_velocity", False, [[0, 0], [1, 1], [3, 3], [7, 7]]),
    ],
)
def test_a_chunk_is_extrapolated_from_past_actions_alone(control, is_absolute, expected):
    label = EpisodeWindow(chunk=2).window_labels({"a": [[1], [3], [7], [99]]})["a"]
    assert extrapolate(control, label, np.array(is_absolute), True)[..., 0].tolist() == expected


def test_the_kernel_interpolates_where_the_nearest_neighbour_steps_whatever_the_units():
    def sample(points):
        features = {"near": points[:, :1], "far": 1e6 + 1e3 * points[:, 1:], "fixed": 0 * points}
        return flatten_features(features), {"action": np.sin(points) @ [[1], [2]]}

    random = np.random.default_rng(0)
    points, asked = random.uniform(-1, 1, (80, 2)), random.uniform(-0.8, 0.8, (40, 2))
    features, labels = sample(asked)
    found = Lookup(*sample(points)).predict(features)
    nearest = np.square((asked[:, None] - points) / points.std(0)).sum(-1).argmin(1)
    expected = sample(points[nearest])[1]["action"]
    np.testing.assert_allclose(found["nearest_neighbor"]["action"], expected)
    np.testing.assert_allclose(found["plain_kernel"]["action"], labels["action"], atol=0.02)


def test_pictures_are_compared_small_and_text_is_not():
    pictures = np.repeat(np.uint8([0, 250, 240]), 40 * 50 * 3).reshape(3, 40, 50, 3)
    features = flatten_features({"camera": pictures, "words": np.array([b"a"] * 3, object)})
    assert {key: value.shape for key, value in features.items()} == {"camera": (3, 14 * 13 * 3)}
    lookup = Lookup({"camera": features["camera"][:2]}, {"action": np.array([5, 6])})
    assert lookup.predict(features)["nearest_neighbor"]["action"].tolist() == [5, 6, 6]


def test_controls_that_the_data_or_the_error_do_not_allow_are_named():
    report = scores(tasks=Tasks(steps=1))
    assert list(report["controls"]["metrics"]) == ["nearest_neighbor/1", "plain_kernel/1"]
    assert "Left out: still, constant_velocity, since they need episodes" in describe_report(report)
    report = scores(error_fn=lambda outputs, labels: outputs["inference_output"].sum())
    assert not report["controls"]["metrics"] and "only the model predicts" in describe_report(
        report
    )
    assert "still" not in describe_report(scores(controls=False))
