"""The research models at sizes that take no time, with most of their options on."""

import functools

import gin
import tensorflow as tf

from tensor2robot import layers
from tensor2robot.research import bcz, grasp2vec, qtopt, vrgripper
from tensor2robot.research.grasp2vec.model import Grasp2VecPreprocessor
from tensor2robot.research.vrgripper.models import DefaultVRGripperPreprocessor
from tensor2robot.specs import make_random_numpy

TOWER = functools.partial(layers.VisionTower, strides=(2,), num_channels=3, num_output_maps=2)
EPISODES = {
    "action_size": 2,
    "gripper_pose_size": 3,
    "episode_length": 10,
    "image_size": (7, 7),
    "tower_cls": TOWER,
    "head_cls": functools.partial(layers.PoseHead, hidden_dim=4, num_layers=1),
    "preprocessor_cls": functools.partial(
        DefaultVRGripperPreprocessor, src_img_res=(10, 12), crop_size=(8, 8)
    ),
}
EMBEDDING = {**EPISODES, "embedding_tower_cls": TOWER, "embed_loss_weight": 1.0, "use_film": True}
RESNET = functools.partial(layers.ResNet, 18, 4, 3, (1,))
CRITIC = {
    "image_size": (8, 8),
    "network_cls": functools.partial(
        qtopt.GraspingNetwork, [("same", 3, 2, 4), ("pool", 2, 2)], 8, [("valid", 2, 1, 8)], [8]
    ),
}


def qt_opt(**options):
    sizes = {"action_sizes": {"close": 1, "move": 2}, "state_sizes": {"height": 1}}
    return qtopt.QTOptModel(binary_actions=["close"], **CRITIC, **sizes, **options)


def bc_z(**options):
    gin.bind_parameter("FilmResNetTorso.resnet_cls", RESNET)
    gin.bind_parameter("BCZPreprocessor.input_size", (12, 16))
    return bcz.BCZModel(image_size=(8, 8), num_waypoints=2, **options)


def grasp_2_vec(**options):
    crops = functools.partial(Grasp2VecPreprocessor, input_size=(12, 16), crop_size=(8, 8))
    return grasp2vec.Grasp2VecModel(
        (8, 8), (6, 6), tower_cls=RESNET, preprocessor_cls=crops, **options
    )


def daml(**options):
    return vrgripper.VRGripperDomainAdaptiveModel(**EPISODES, **options)


MODELS = {
    "VRGripperRegressionModel": lambda: vrgripper.VRGripperRegressionModel(
        use_gripper_input=False,
        action_decoder_cls=lambda n: layers.MAFDecoder(n, 1, [4]),
        **EPISODES,
    ),
    "VRGripperDomainAdaptiveModel": daml,
    "VRGripperEnvRegressionModelMAML": lambda: vrgripper.VRGripperEnvRegressionModelMAML(
        daml(predict_con_gripper_pose=True)
    ),
    "VRGripperEnvTecModel": lambda: vrgripper.VRGripperEnvTecModel(
        num_waypoints=2, predict_end_weight=1.0, **EMBEDDING
    ),
    "VRGripperEnvVisionTrialModel": lambda: vrgripper.VRGripperEnvVisionTrialModel(
        retrial=True, embed_motion=True, **EMBEDDING
    ),
    "VRGripperEnvSimpleTrialModel": lambda: vrgripper.VRGripperEnvSimpleTrialModel(
        retrial=True, num_mixture_components=2, episode_length=10
    ),
    "GraspingCritic": lambda: qtopt.GraspingCritic(action_batch_size=3, **CRITIC),
    "QTOptModel": qt_opt,
    "Grasp2VecModel": grasp_2_vec,
    "BCZModel": lambda: bc_z(
        state_components=[("xyz", 3)],
        num_past=2,
        num_total_users=2,
        predict_stop=True,
        mask_stop_token=True,
    ),
}


def batch(model, mode="train", size=2):
    """Random (features, labels) as tensors, after preprocessing. Integers are 0 or 1."""
    specs = model.get_feature_specification(mode), model.get_label_specification(mode)
    arrays = [make_random_numpy(spec, batch_size=size, seed=n) for n, spec in enumerate(specs)]
    return tf.nest.map_structure(lambda x: tf.constant(x % 2 if x.dtype.kind == "i" else x), arrays)
