import dataclasses
import os
import shutil
import subprocess

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tensor2robot.errors import ConfigError, DataError, ExportError
from tensor2robot.export.demonstrations import pack, unpack
from tensor2robot.predictors.samples import prepare_samples
from tests.predictors.test_demonstrations import record
from tests.support.docs import ROOT

RNG = np.random.default_rng(0)
EPISODES = [
    {"joints": joints, "action": np.sin(joints[:, :2])}
    for joints in (RNG.normal(size=(steps, 3)) for steps in (5, 9, 7, 60))
]
A, B, C, LONG = EPISODES
ASKED = {"state": RNG.normal(size=(4, 2, 3))}
KINDS = ["savedmodel", "litert"]


def assert_same(first, second, asked=ASKED, tolerance=0.0):
    expected, found = first.predict(asked), second.predict(asked)
    assert expected.keys() == found.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_adding_and_dropping_equal_adapting_on_what_is_left(teachable, kind, caplog):
    predictor = getattr(teachable, kind)
    first = predictor.add_episodes([A])
    grown = first.add_episodes([B]).add_episodes(C)
    assert [shown.num_steps for shown in grown.demonstrations] == [5, 9, 7]
    assert_same(grown, predictor.adapt_to_episodes([A, B, C]))
    assert_same(grown.drop(1), predictor.adapt_to_episodes([A, C]))
    assert_same(first, predictor.adapt_to_episodes([A]))
    with pytest.raises(DataError, match="before you drop its last"):
        first.drop(-1)
    assert np.abs(first.predict(ASKED)["action"] - grown.predict(ASKED)["action"]).max() > 0.01
    assert not caplog.text
    with pytest.raises(ConfigError, match="expected one of 0 to 2"):
        grown.drop(3)


def test_an_inner_loop_starts_again_from_the_trained_weights(maml, task):
    x, y = task.features["state"], task.labels["action"]
    grown = maml.predictor.adapt({"state": x[:2]}, {"action": y[:2]})
    grown = grown.add({"state": x[2:5]}, {"action": y[2:5]}).add({"state": x[5]}, {"action": y[5]})
    assert_same(grown, maml.predictor.adapt(task.features, task.labels), task.queries)


def test_adapting_again_says_what_it_discards(teachable, caplog):
    teachable.litert.adapt_to_episodes([A, B]).adapt_to_episodes([C])
    assert "without this task's 2 demonstration(s). To keep them, call add_episodes" in caplog.text


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([{**A, "task": "lift"}, {**B, "task": "push"}], r"found \['lift', 'push'\]"),
        ([{**A, "task": [1, 1, 2, 2, 2]}], "Expected one task in episode 0"),
        ([A, {"joints": [], "action": []}], "Expected steps in episode 1"),
        ([], "found none"),
    ],
)
def test_several_tasks_or_no_steps_are_refused(teachable, episodes, message):
    for teach in (teachable.litert.adapt_to_episodes, teachable.litert.add_episodes):
        with pytest.raises(DataError, match=message):
            teach(episodes)


def test_adding_another_tasks_episode_is_refused(teachable):
    task = teachable.litert.adapt_to_episodes({**A, "task": "lift"})
    with pytest.raises(DataError, match=r"more episodes of \['lift'\], found \['push'\]"):
        task.add_episodes({**B, "task": "push"})
    assert len(task.add_episodes(B).demonstrations) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_rows_that_the_model_keeps_are_joined(teachable, kind, caplog):
    task = getattr(teachable, kind).adapt_to_episodes(EPISODES)
    assert "thinned from 81 samples to 40" in caplog.text
    manifest = task.adaptable_manifest
    few = prepare_samples(task.demonstrations, manifest)[0]
    every = prepare_samples(task.demonstrations, dataclasses.replace(manifest, max_samples=None))[0]
    assert (len(few["labels/action"]), len(every["labels/action"])) == (40, 81)
    assert task.snapshot.state["state/embeddings"].shape[0] == 40
    # The three short episodes are whole.
    np.testing.assert_array_equal(few["labels/action"][:21], every["labels/action"][:21])


@pytest.mark.parametrize(("kind", "name"), [("savedmodel", "task"), ("litert", "task.tflite")])
def test_a_task_that_kept_its_demonstrations_is_taught_further(teachable, kind, name, tmp_path):
    predictor = getattr(teachable, kind)
    task = predictor.adapt_to_episodes([A, B])
    kept = t2r.load_predictor(task.save(tmp_path / name, keep_demonstrations=True))
    assert list(map(str, kept.demonstrations)) == ["episode 0: 5 steps", "episode 1: 9 steps"]
    assert_same(kept, task)
    assert_same(kept.add_episodes(C), predictor.adapt_to_episodes([A, B, C]))
    frozen = t2r.load_predictor(kept.save(tmp_path / "frozen" / name))
    assert_same(frozen, task, tolerance=1e-5)
    with pytest.raises(ExportError, match="keep_demonstrations=True"):
        frozen.add_episodes(C)


@pytest.mark.slow
def test_a_format_that_cannot_adapt_still_keeps_the_demonstrations(teachable, tmp_path, caplog):
    pytest.importorskip("tf2onnx")
    task = teachable.savedmodel.adapt_to_episodes([A, B])
    kept = t2r.load_predictor(task.save(tmp_path / "task.onnx", keep_demonstrations=True))
    assert "cannot adapt by itself" in caplog.text
    assert_same(task, kept, tolerance=1e-4)
    assert_same(task, teachable.savedmodel.adapt_to_demonstrations(kept.demonstrations))
    with pytest.raises(ExportError, match="--add_to"):
        kept.add_episodes(C)


@pytest.mark.parametrize("keep", [False, True])
def test_a_reloaded_task_never_gives_way_to_unadapted_weights(anil, task, keep, tmp_path, caplog):
    old, new = (t2r.load_predictor(p).adapt(task.features, task.labels) for p in anil.paths)
    policy = t2r.load_predictor(old.save(tmp_path / "policy.tflite", keep_demonstrations=keep))
    shutil.copy(os.path.join(anil.paths[1], "model.tflite"), tmp_path / "policy.tflite")
    assert policy.restore() == keep
    assert_same(policy, new if keep else old, task.queries)
    assert ("has not been adapted" in caplog.text) != keep


def test_text_survives_packing():
    words = np.array([b"lift\x00", b"", "caf\xe9".encode()], object)
    shown = t2r.predictors.Demonstration("day 1", "t", True, {"features/word": words})
    (found,) = unpack(pack([shown]))
    assert (str(found), list(found.arrays["features/word"])) == (str(shown), list(words))


def test_the_command_teaches_lists_drops_and_moves_a_task(teachable, tmp_path, capsys):
    def output_of(*argv, code=0):
        assert run(["adapt", *map(str, argv)]) == code
        return "".join(capsys.readouterr())

    record(tmp_path / "first", {"lift": [A, B]})
    record(tmp_path / "more", {"lift": [C]})
    learner, out = teachable.litert.model_path, tmp_path / "task.tflite"
    output_of(learner, "--out", out, tmp_path / "first", "--keep_demonstrations")
    output_of(out, tmp_path / "more", "--out", out, "--drop", 0)
    listed = [line.rpartition(": ")[2] for line in output_of(out, "--list").splitlines()]
    assert listed == ["9 steps of 'lift'", "7 steps of 'lift'"]
    output_of(learner, "--add_to", out, "--out", tmp_path / "moved")
    for path in (out, tmp_path / "moved"):
        assert_same(t2r.load_predictor(path), teachable.litert.adapt_to_episodes([B, C]))
    assert "holds no demonstrations" in output_of(learner, "--out", out, code=1)
    assert "--out" in output_of(learner, tmp_path / "first", code=1)


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("T2R_ROBOT_PYTHON"),
    reason="T2R_ROBOT_PYTHON does not name a Python with only requirements-robot.txt installed",
)
def test_a_closed_form_learner_is_taught_without_tensorflow(teachable, tmp_path):
    script = """if True:
        import importlib.util, sys
        from tensor2robot import load_predictor
        from tensor2robot.bin.t2r import run
        assert not importlib.util.find_spec("tensorflow")
        task = load_predictor(sys.argv[1]).adapt_to_episodes("first")
        task.save("task.tflite", keep_demonstrations=True)
        sys.exit(run(["adapt", "task.tflite", "more", "--out", "task.tflite"]))
    """
    record(tmp_path / "first", {"lift": [A, B]})
    record(tmp_path / "more", {"lift": [C]})
    python = os.path.abspath(os.environ["T2R_ROBOT_PYTHON"])
    command = [python, "-c", script, teachable.litert.model_path]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)
    expected = teachable.savedmodel.adapt_to_episodes([A, B, C])
    assert_same(expected, t2r.load_predictor(tmp_path / "task.tflite"), tolerance=1e-3)
