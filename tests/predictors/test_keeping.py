"""Demonstrations are never lost, and a robot's task never changes under it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tensor2robot.errors import ConfigError, ExportError, RemoteError, SpecError
from tensor2robot.policies import RegressionPolicy
from tests.predictors.test_demonstrations import record
from tests.predictors.test_teaching import ASKED, EPISODES, A, B, C, assert_same


def count_steps(path):
    return [kept.num_steps for kept in t2r.load_predictor(path).demonstrations]


def test_no_way_of_saving_over_a_task_discards_its_demonstrations(
    teachable, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    learner = teachable.litert
    learner.adapt_to_episodes([A, B]).save("task.tflite", keep_demonstrations=True)
    record(tmp_path / "more", {"lift": [C]})
    task, other = t2r.load_predictor("task.tflite"), learner.adapt_to_episodes(C)
    for way in (
        lambda: other.save("./task.tflite", keep_demonstrations=True),
        lambda: task.save("task.tflite", keep_demonstrations=False),
        lambda: learner.save("task.tflite"),
        lambda: t2r.export_model(teachable.model, None, "task.tflite"),
        lambda: t2r.predictors.quantize(
            teachable.savedmodel.adapt_to_episodes(A), "task.tflite", [A]
        ),
    ):
        with pytest.raises(ExportError, match="would discard"):
            way()
    assert run(["adapt", learner.model_path, "more", "--out", "task.tflite"]) == 1
    assert "--overwrite" in capsys.readouterr().err and count_steps("task.tflite") == [5, 9]
    assert count_steps(task.add_episodes("more").save("./task.tflite")) == [5, 9, 7]
    assert count_steps(other.save("task.tflite", overwrite=True)) == [7]


@settings(max_examples=10)
@given(
    st.lists(st.sampled_from(["add", "drop", "save", "load"]), min_size=3, max_size=8), st.randoms()
)
def test_a_task_survives_any_order_of_add_drop_save_and_load(
    teachable, tmp_path_factory, steps, random
):
    path, expected = tmp_path_factory.mktemp("task") / "task.tflite", [A]
    task, saved = teachable.litert.adapt_to_episodes(A), [A]
    task.save(path, keep_demonstrations=True)
    for step in steps:
        if step == "add":
            expected = [*expected, random.choice(EPISODES)]
            task = task.add_episodes(expected[-1])
        elif step == "drop" and len(expected) > 1:
            index = random.randrange(len(expected))
            task, expected = task.drop(index), expected[:index] + expected[index + 1 :]
        elif step == "save":
            task.save(path)
            saved = expected
        elif step == "load":
            task, expected = t2r.load_predictor(path), saved
    assert [kept.num_steps for kept in task.demonstrations] == [len(e["action"]) for e in expected]
    assert_same(task, teachable.litert.adapt_to_episodes(expected))


@pytest.mark.parametrize("kind", ["savedmodel", "litert"])
def test_a_learner_with_no_task_is_refused_alike(teachable, kind, tmp_path):
    learner = getattr(teachable, kind)
    with pytest.raises(SpecError, match=r"adapt\("):
        learner.predict(ASKED)
    for predictor in (learner, learner.adapt()):
        with pytest.raises(ConfigError, match="no task yet"):
            RegressionPolicy(predictor).SelectAction(np.zeros(3))
    with pytest.raises(ExportError, match="no demonstrations"):
        learner.adapt().save(tmp_path / "task.tflite")


def test_another_task_takes_over_only_as_an_episode_starts(teachable, tmp_path):
    pytest.importorskip("websockets")
    first, second = (teachable.litert.adapt_to_episodes(episode) for episode in (A, B))
    served = t2r.load_predictor(first.save(tmp_path / "task.tflite"), follow=True, poll_secs=60)
    with served, t2r.serving.PolicyServer(served, port=0) as server:
        robot, neighbour = t2r.load_predictor(server.url), t2r.load_predictor(server.url)
        second.save(tmp_path / "task.tflite")
        served._catch_up()
        assert_same(served, first)
        neighbour.start_episode()
        assert_same(neighbour, second)
        assert_same(robot, first)
        robot.start_episode()
        assert_same(robot, second)


def test_a_server_that_comes_back_with_another_task_is_not_followed_in_silence(teachable):
    pytest.importorskip("websockets")
    first, second = (teachable.litert.adapt_to_episodes(episode) for episode in (A, B))
    with t2r.serving.PolicyServer(first, port=0) as server:
        robot, port = t2r.load_predictor(server.url), int(server.url.rpartition(":")[2])
    refusal = pytest.raises(RemoteError, match="another task, or with none")
    with t2r.serving.PolicyServer(teachable.litert, port=port), refusal:
        robot.predict(ASKED)
    with t2r.serving.PolicyServer(second, port=port):
        for _ in range(2):
            with pytest.raises(RemoteError, match="another task"):
                robot.predict(ASKED)
        robot.start_episode()
        assert_same(robot, second)
