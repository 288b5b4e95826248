import json

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tensor2robot.randomness import seed_scope
from tensor2robot.research.pusht import model
from tests.layers.published import tiny_resnet

RANDOM = np.random.default_rng(0)
GOAL = [256, 256, np.pi / 4]


def write_store(path, action_size=2):
    """In two episodes, the agent goes right and is told to."""
    zarr = pytest.importorskip("zarr")
    store, steps = zarr.open_group(str(path), mode="w"), np.arange(24) % 12
    state = np.float32([[30 + 40 * n, 100, 300 + n, 300, 1] for n in steps])
    store["data/state"], store["data/action"] = state, state[:, :action_size] + 10
    store["data/img"] = RANDOM.integers(256, size=(24, 96, 96, 3)).astype(np.float32)
    store["meta/episode_ends"] = np.array([12, 24])
    return str(path)


@pytest.mark.slow
@pytest.mark.parametrize("name, suffixes", [("pusht", ["", "_mse"]), ("pusht_image", [""])])
def test_it_imports_trains_and_scores_each_head(name, suffixes, tmp_path):
    pytest.importorskip("gym_pusht")
    bindings = [
        f"run_pusht.source = {write_store(tmp_path / 'demos.zarr')!r}",
        f"PretrainedEncoder.model = {tiny_resnet(tmp_path / 'net')!r}",
        "run_pusht.num_trials = 2",
        "STEPS = 2",
        "piecewise_linear.boundaries = [0, 1, 2]",
        "FlowMatchingDecoder.num_blocks = 1",
        "DefaultRecordInputGenerator.batch_size = 4",
    ]
    assert run(["run", name, "--out", str(tmp_path / "out"), "--gin_bindings", *bindings]) == 0
    metrics = json.loads((tmp_path / "out/report.json").read_bytes())["metrics"]
    assert metrics.pop("success_late")["n"] == 1
    assert metrics.keys() == {m + end for m in ("max_reward", "success") for end in suffixes}
    assert all(metric["n"] == 2 and 0 <= metric["mean"] < 0.95 for metric in metrics.values())
    assert np.asarray(Image.open(tmp_path / f"out/{name}.gif").convert("RGB")).std() > 20
    if name == "pusht":
        policy, seen = t2r.load_predictor(tmp_path / "out/mse/export"), {"state": np.ones((2, 5))}
        lite = t2r.load_predictor(policy.save(tmp_path / "policy.tflite"))
        np.testing.assert_allclose(*(p.predict(seen)["action"] for p in (lite, policy)), atol=0.01)


@pytest.mark.parametrize("size, message", [(0, "Set run_pusht.source"), (3, "action of 2")])
def test_other_data_is_refused(size, message, tmp_path, capsys):
    pytest.importorskip("gym_pusht")
    source = write_store(tmp_path / "demos.zarr", size) if size else str(tmp_path / "absent")
    binding = f"run_pusht.source = {source!r}"
    assert run(["run", "pusht", "--out", str(tmp_path / "out"), "--gin_bindings", binding]) == 1
    assert message in capsys.readouterr().err


def preprocessed(state, action, mode="eval", goal=GOAL):
    preprocessor = model.PushTStateModel(chunk=3).preprocessor
    features = {"state": state, "goals": np.tile(goal, (len(state), 2, model.NUM_GOALS, 1))}
    batch = features, {"action": action, "chunk_mask": np.ones((len(state), 3))}
    with seed_scope(0):
        tensors = tf.nest.map_structure(lambda x: tf.constant(x, tf.float32), batch)
        return preprocessor, *preprocessor.preprocess(*tensors, mode)


def test_the_blocks_frame_gives_back_the_targets_that_it_took():
    state, action = RANDOM.uniform(0, 500, (4, 2, 5)), RANDOM.uniform(0, 500, (4, 3, 2))
    preprocessor, features, labels = preprocessed(state, action)
    found = preprocessor.postprocess({"action": labels.action, "now": features.now})
    np.testing.assert_allclose(found["action"], action, atol=0.01)


def test_a_training_sample_is_the_scene_with_its_own_goal_or_that_scene_mirrored():
    """The T's axis at the goal is x + y = 512. That mirror takes (x, y) to (512 − y, 512 − x)."""
    state = RANDOM.uniform([100] * 4 + [0], [400] * 4 + [6], (1, 2, 5))
    action = RANDOM.uniform(100, 400, (1, 3, 2))
    mirrored = np.concatenate([512 - state[..., [1, 0, 3, 2]], np.pi / 2 - state[..., 4:]], -1)
    both = np.concatenate([state, mirrored]), np.concatenate([action, 512 - action[..., ::-1]])
    shift = np.array([30, -20, 30, -20, 0])
    moved = (state + shift).repeat(20, 0), (action + shift[:2]).repeat(20, 0)
    expected, found = (
        np.c_[features.scene, np.reshape(labels.action, (-1, 6))]
        for _, features, labels in (
            preprocessed(*both),
            preprocessed(*moved, "train", GOAL + shift[2:]),
        )
    )
    is_same = np.abs(found[:, None] - expected).max(-1) < 1e-3
    assert is_same.any(1).all() and is_same.any(0).all()


def test_goals_in_hindsight_are_a_little_on_at_the_ends_of_pushes_and_at_the_end():
    x = [0, 0, 2, 4, 7, 7, 7, 20, 30, 30, 31]
    later = model.find_later_poses(np.c_[x, np.zeros((11, 2))])[..., 0]
    assert later[0].tolist() == [4, 7, 20, 7, 30, 31, 31, 31]
    assert later[4].tolist() == [20, 20, 20, 30, 31, 31, 31, 31]
    assert later[-1].tolist() == [31] * 8


def test_the_squared_error_head_is_scored_on_the_action_that_it_takes():
    decoder = model.NoiselessDecoder(3, width=8, num_blocks=1)
    params, labels = decoder(tf.constant(RANDOM.normal(size=(5, 2)), tf.float32)), tf.ones([5, 3])
    taken = decoder.sample(params, tf.ones([5, 3]))
    np.testing.assert_allclose(decoder.entry_losses(params, labels), (taken - 1) ** 2, atol=1e-5)
