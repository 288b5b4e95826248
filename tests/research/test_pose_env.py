import gymnasium.utils.env_checker
import numpy as np
import pytest

from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent
from tensor2robot.research.pose_env import (
    PoseEnvContinuousMCModel,
    PoseEnvRegressionModel,
    PoseEnvRegressionModelMAML,
    PoseToyEnv,
    experiment,
)

pytestmark = pytest.mark.both_engines


def ball_pixel(image):
    rows, columns = np.nonzero((image == [255, 217, 26]).all(-1))
    return columns.mean(), rows.mean()


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_it_is_a_gymnasium_environment():
    env = PoseToyEnv()
    gymnasium.utils.env_checker.check_env(env, skip_render_check=True)
    env.reset(seed=0)
    _, reward, is_over, _, info = env.step(env.get_demonstration() + np.array([0.3, 0.4]))
    assert is_over and reward == pytest.approx(-0.5)
    assert env.action_space.contains(info["target_pose"])


def test_the_offset_moves_the_answer_and_not_the_image():
    drifting, calibrate = PoseToyEnv(), PoseToyEnv(hidden_drift=False)
    offsets = []
    for task in range(2):
        drifting.reset_task(task)
        calibrate.reset_task(task)
        for _ in range(2):
            np.testing.assert_array_equal(drifting.reset()[0], calibrate.reset()[0])
            offsets.append(drifting.get_demonstration() - calibrate.get_demonstration())
    np.testing.assert_allclose(offsets[0], offsets[1], atol=1e-6)
    assert np.abs(offsets[0] - offsets[2]).max() > 0.01 and np.abs(offsets).max() <= 0.3


def test_a_turned_frame_keeps_the_shape_of_the_answers_and_defeats_the_mean_residual():
    env = PoseToyEnv(max_turn=30, max_scale=1.25)
    images, poses, places = [], [], []
    for task in range(8):
        env.reset_task(task)
        scenes = [
            (env.reset()[0], env.get_demonstration(), env._data.mocap_pos[0, :2].copy())
            for _ in range(8)
        ]
        for found, part in zip((images, poses, places), zip(*scenes, strict=True), strict=True):
            found.append(part)
    images, poses, places = map(np.array, (images, poses, places))
    assert all(env.action_space.contains(pose) for pose in poses.reshape(-1, 2))
    twists = np.diff(poses @ [1, 1j]) / np.diff(places @ [1, 1j])
    np.testing.assert_allclose(twists, twists[:, :1].repeat(7, 1), atol=1e-4)
    assert 15 < np.abs(np.angle(twists, deg=True)).max() <= 30
    assert 0.1 < np.abs(np.log(np.abs(twists))).max() <= np.log(1.25)
    answers = (
        experiment.add_mean_residual(places, poses[:, :4]),
        experiment.calibrate(images, poses[:, :4]),
    )
    shifted, calibrate = (np.linalg.norm(x - poses[:, 4:], axis=-1).mean() for x in answers)
    assert shifted > 0.08 and calibrate < 0.025


def test_by_default_a_seed_gives_the_released_scene():
    env = PoseToyEnv()
    image, _ = env.reset(seed=5)
    np.testing.assert_allclose(env.get_demonstration(), [-0.6153017, -0.2218241], atol=1e-6)
    assert PoseToyEnv(light=0.5).reset(seed=5)[0].max() == round(image.max() / 2)


def test_the_camera_sees_x_to_the_right_and_y_upwards():
    env = PoseToyEnv(hidden_drift=False)
    env.reset_task(0)
    scenes = [(ball_pixel(env.reset()[0]), env.get_demonstration()) for _ in range(40)]
    pixels, poses = (np.array(part) for part in zip(*scenes, strict=True))
    assert np.corrcoef(pixels[:, 0], poses[:, 0])[0, 1] > 0.9
    assert np.corrcoef(pixels[:, 1], poses[:, 1])[0, 1] < -0.7


def predict(model, features):
    return model.predict_fn(model.serving_preprocessor.preprocess(features, None, "infer")[0])


def test_with_no_history_the_packed_features_leave_the_policy_unadapted():
    model = PoseEnvRegressionModelMAML(inner_loop=MAMLInnerLoopGradientDescent(0.01))
    image, _ = PoseToyEnv().reset(seed=0)
    plain = predict(model.base_model, model.base_model.pack_features(image))["inference_output"]
    found = predict(model, model.pack_features(image, None, 0))["inference_output"]
    np.testing.assert_allclose(found[0], plain, atol=1e-6)
    shown = model.pack_features(image, [[(image, [0.9, 0.6], 0.0, image, True, {})]], 0)
    assert np.abs(predict(model, shown)["inference_output"][0] - plain).max() > 1e-3


def test_a_negative_reward_never_turns_the_loss_around():
    model, outputs = PoseEnvRegressionModel(), {"inference_output": np.zeros((1, 2), np.float32)}

    def loss(reward):
        labels = {"target_pose": np.ones((1, 2), np.float32), "reward": np.float32([[reward]])}
        image = {"state": np.zeros((1, 64, 64, 3), np.float32)}
        return float(model.loss_fn(model.pure.check(image, labels, "train")[1], outputs, "train"))

    assert [loss(0), loss(-0.5), loss(-2)] == [1, 0.5, 0]


def test_the_critic_scores_many_actions_as_it_scores_each():
    image = PoseToyEnv().reset(seed=0)[0][None]
    poses = np.float32([[0.1, 0.2], [-0.5, 0.3], [0, 0]])
    single, tiled = PoseEnvContinuousMCModel(), PoseEnvContinuousMCModel(action_batch_size=3)
    for path, variable in tiled.named_variables.items():
        variable.assign(single.named_variables[path])
    each = predict(single, {"state/image": image.repeat(3, 0), "action/pose": poses})
    together = predict(tiled, {"state/image": image, "action/pose": poses[None]})
    np.testing.assert_allclose(together["q_predicted"][0], each["q_predicted"][:, 0], atol=1e-5)
