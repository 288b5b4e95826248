import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel
from tensor2robot.research import vrgripper
from tensor2robot.research.regions import RegionTower
from tests.support import small


def episodes(model, count):
    specs = (
        model._episode_feature_specification("infer"),
        model._episode_label_specification("infer"),
    )
    arrays = [t2r.specs.make_random_numpy(spec, batch_size=3, seed=0) for spec in specs]
    return tf.nest.map_structure(lambda x: tf.constant(x[:count]), arrays)


def test_the_domain_adaptive_model_adapts_on_video_and_nothing_else():
    model = vrgripper.VRGripperEnvRegressionModelMAML(small.daml())
    features, _ = episodes(model.base_model, 1)

    def adapted(**changes):
        return model.adapt_fn({**features, **changes})["weights/tower/maps/kernel"]

    assert not model.adapts_with_labels
    np.testing.assert_array_equal(adapted(gripper_pose=features.gripper_pose + 1), adapted())
    assert np.any(adapted(image=1 - features.image) != adapted())
    assert not any("learned_loss" in path for path in model.adapt_fn(features))


def test_a_loss_output_that_the_model_lacks_is_named():
    loop = MAMLInnerLoopGradientDescent(loss_output="learnt_loss")
    model = MAMLModel(small.daml(), inner_loop=loop)
    with pytest.raises(ConfigError, match="Did you mean 'learned_loss'"):
        model.adapt_fn(episodes(model.base_model, 1)[0])


def test_the_loss_is_in_the_given_units_and_only_the_outer_one_is_multiplied():
    model = vrgripper.VRGripperRegressionModel(
        output_mean=[1, 2], output_stddev=3, outer_loss_multiplier=10, **small.EPISODES
    )
    features, labels = small.batch(model)
    outputs = model.inference_network_fn(features, labels, "eval")
    error = np.mean(np.square((outputs["inference_output"] - labels.action) / 3))
    for params, factor in [({"is_inner_loop": True}, 1), ({"is_outer_loss": True}, 10)]:
        loss = model.model_train_fn(features, labels, outputs, "eval", None, params)
        np.testing.assert_allclose(loss, factor * error, rtol=1e-5)


@pytest.mark.parametrize("name", ["VRGripperEnvTecModel", "VRGripperEnvVisionTrialModel"])
@pytest.mark.parametrize("count", [pytest.param(0, marks=pytest.mark.onednn), 1, 2])
def test_adapting_once_and_acting_equals_the_whole_model(name, count):
    model = small.MODELS[name]()
    (shown, labels), (asked, _) = episodes(model, count), episodes(model, 3)
    task = {"condition": {"features": shown, "labels": labels}, "inference": {"features": asked}}
    whole = model.predict_fn(tf.nest.map_structure(lambda x: x[None], task))["inference_output"]
    found = model.act_fn(model.adapt_fn(shown, labels), asked)["inference_output"]
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found, whole[0], atol=1e-5)


@pytest.mark.parametrize("retrial", [False, True])
def test_only_a_retrial_model_reads_how_the_trial_went(retrial):
    model = vrgripper.VRGripperEnvSimpleTrialModel(retrial=retrial, episode_length=12)
    features, labels = episodes(model, 2)
    told = [{**labels, "success": tf.fill([2, 12, 1], outcome)} for outcome in (0.0, 1.0)]
    failed, succeeded = (model.adapt_fn(features, side)["embedding"] for side in told)
    assert np.any(failed != succeeded) == retrial


def test_a_subclass_describes_its_own_episodes():
    class Touch(vrgripper.VRGripperEnvTecModel):
        def _episode_feature_specification(self, mode):
            return t2r.TensorSpecStruct(touch=t2r.ExtendedTensorSpec((10, 5), tf.float32))

    model = Touch(episode_length=10)
    assert model.get_feature_specification("train")["condition/features/touch"].shape[1:] == (10, 5)
    features, _ = episodes(model, 2)
    assert model.act_fn(model.adapt_fn(features), features)["inference_output"].shape == (2, 10, 7)


def test_random_steps_keep_their_order_and_both_ends():
    for seed in range(20):
        steps = vrgripper.make_fixed_length(range(30), 6, np.random.default_rng(seed))
        assert steps == sorted(steps) and (steps[0], len(steps), steps[-1]) == (0, 6, 29)


def test_a_shared_tower_embeds_the_features_of_what_went_ahead():
    model = vrgripper.VRGripperEnvTecModel(
        fc_embed_size=16,
        share_tower=True,
        embed_motion=True,
        use_film=True,
        episode_length=2,
        image_size=(30, 30),
        tower_cls=lambda: RegionTower(num_channels=16),
    )
    frames = np.full((1, 2, 30, 30, 3), 0.5, np.float32)
    frames[0, 0, 22:27, 3:8] = frames[0, 1, 2:7, 3:8] = (0.9, 0.1, 0.1)
    frames[0, :, 12:16, 15:27] = (0.1, 0.1, 0.9)
    found = model.adapt_fn({"image": frames, "gripper_pose": tf.zeros([1, 2, 14])})["embedding"]
    moved = model.network["tower"].moments(frames[:, 1, :10])[0, :16]
    assert abs(np.corrcoef(found, moved)[0, 1]) > 0.999
    assert not any("embedding_tower" in path for path in model.named_variables)
