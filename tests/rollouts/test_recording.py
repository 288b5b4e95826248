import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.policies import CEMPolicy
from tensor2robot.rollouts import DemonstrationPolicy, make_env, run_env, run_meta_env
from tests.support.fakes import FunctionPredictor, spec
from tests.support.worlds import Offset, offset_learner


def episodes(path):
    return list(t2r.read_episodes(path).as_numpy_iterator())


@pytest.mark.both_engines
def test_records_follow_a_windowed_models_specs(tmp_path):
    model = t2r.GeneralRegressionModel(
        {
            "camera": {"shape": [2, 16, 16, 3], "name": "pixels", "data_format": "png"},
            "state": {"shape": [2, 2]},
        },
        {"target": {"shape": [3, 2]}, "chunk_mask": {"shape": [3]}},
        episode_window=t2r.EpisodeWindow(history=2, chunk=3),
    )
    env = gym.wrappers.AddRenderObservation(Offset(), render_only=False)
    run_env(env, root_dir=tmp_path, num_episodes=2, t2r_model=model)
    generator = t2r.DefaultRecordInputGenerator(str(tmp_path))
    generator.set_specification_from_model(model, "eval")
    ((features, labels),) = generator.create_dataset_input_fn("eval")()
    assert features.camera.shape == (6, 2, 16, 16, 3)
    # The label came from the info, although the actions were random.
    np.testing.assert_array_equal(labels.target[:, 0], features.state[:, -1])


def test_with_no_model_records_have_the_observations_own_keys(tmp_path):
    env = Offset()
    run_env(env, DemonstrationPolicy(env), root_dir=tmp_path / "a", num_episodes=1)
    (episode,) = episodes(tmp_path / "a")
    np.testing.assert_array_equal(episode["observation"], episode["action"])
    assert len(np.unique(episode["observation"])) == 6
    assert episode["done"].tolist() == [False, False, True] and episode["is_demo"].all()
    run_env(make_env("Blackjack-v1"), root_dir=tmp_path / "b", num_episodes=1)
    assert episodes(tmp_path / "b")[0]["observation"].shape[1:] == (3,)


def test_a_critic_that_scores_many_actions_records_the_one_it_took(tmp_path):
    def q(batch):
        return {"q_predicted": -np.square(batch["action/move"] - batch["state/x"]).sum(-1)}

    specs = {"state/x": spec(2), "action/move": spec(64, 2, name="move")}
    policy = CEMPolicy(FunctionPredictor(q, specs, label_specs={"reward": spec(1)}), cem_iters=6)
    run_env(Offset(), policy, root_dir=tmp_path, num_episodes=1, seed=0)
    (episode,) = episodes(tmp_path)
    np.testing.assert_allclose(episode["move"], episode["state/x"], atol=0.05)
    assert episode["reward"].shape == (3, 1)


def test_tasks_of_different_runs_keep_different_names(tmp_path):
    for worker in range(2):
        options = {"num_tasks": 2, "num_demos": 2, "seed": 0, "task": worker}
        run_meta_env(Offset(), root_dir=tmp_path, t2r_model=offset_learner(), **options)
    offsets = {}
    for episode in episodes(tmp_path):
        offsets.setdefault(episode["task"], []).extend(episode["action"] - episode["joints"])
    assert [len(steps) for steps in offsets.values()] == [6] * 4
    assert all(np.std(steps, 0).max() < 1e-6 for steps in offsets.values())


def test_a_function_may_make_the_protos_and_a_crash_keeps_finished_episodes(tmp_path):
    def to_protos(episode):
        if calls.append(len(episode)) or len(calls) == 3:
            raise RuntimeError("the robot stopped")
        return [tf.train.Example() for _ in episode]

    calls = []
    with pytest.raises(RuntimeError):
        run_env(Offset(), None, None, to_protos, root_dir=tmp_path, task=2, global_step=9)
    (file,) = tmp_path.glob("policy_collect/gs9_t2_*.tfrecord")
    assert len(list(tf.data.TFRecordDataset(str(file)))) == 6


def test_means_go_to_tensorboard(tmp_path):
    options = {"global_step": 4, "tag": "eval", "write_tf_summary": True}
    report = run_env(Offset(), root_dir=tmp_path, num_episodes=2, **options)
    (file,) = tmp_path.glob("live_eval_0/*")
    events = [tf.compat.v1.Event.FromString(r.numpy()) for r in tf.data.TFRecordDataset(str(file))]
    found = {(e.step, v.tag): tf.make_ndarray(v.tensor) for e in events for v in e.summary.value}
    assert found[4, "eval/reward"] == pytest.approx(report["metrics"]["reward"]["mean"])
