"""The configs with the papers' sizes: their records' shapes, their outputs and their gradients."""

from pathlib import Path

import gin
import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.research import qtopt
from tensor2robot.specs import make_random_numpy

CONFIGS = {path.stem: path for path in Path(__file__).parents[2].glob("research/*/*/paper_*.gin")}
FRAMES = ("condition_ep0/image0", (40, 220, 300, 3))
SHAPES = {
    "paper_mil": (FRAMES, "inference_output", (1, 40, 7)),
    "paper_daml": (FRAMES, "inference_output", (1, 40, 7)),
    "paper_tec": (FRAMES, "condition_embedding", (1, 32)),
    "paper_wtl": (("condition_ep1/success", (40, 1)), "inference_output", (1, 40, 7)),
    "paper_qtopt": (("next/image_1", (512, 640, 3)), "q_predicted", (1,)),
    "paper_grasp2vec": (("present_image", (512, 640, 3)), "goal_spatial", (30, 30, 1024)),
    "paper_bcz": (("present/image/encoded", (512, 640, 3)), "action_trajectory", (10, 7)),
}


def test_none_is_left_out():
    assert CONFIGS.keys() == SHAPES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_shapes_and_gradients(name):
    # The search's width is no size of the network, and only costs time here.
    t2r.parse_gin_config([CONFIGS[name]], ["cross_entropy_search.num_samples = 6"])
    model = gin.get_bindings("train_eval_model")["t2r_model"]
    preprocessor, ((record_key, record_shape), output, shape) = model.preprocessor, SHAPES[name]
    specs = [preprocessor.get_in_feature_specification("train")]
    specs.append(preprocessor.get_in_label_specification("train"))
    assert {spec.name: spec.shape for spec in specs[0].values()}[record_key] == record_shape
    size = 1 if name == "paper_grasp2vec" else 2
    batch = preprocessor.preprocess(
        *(make_random_numpy(s, batch_size=size) for s in specs), "train"
    )
    assert model.inference_network_fn(*batch, "eval")[output].shape == (size, *shape)
    gradients = model.compute_gradients(*batch).gradients
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    paths = zip(model.named_trainable_variables, gradients, strict=True)
    assert not [path for path, gradient in paths if "kernel" in path and not np.any(gradient)]


def test_the_grasping_network_meets_the_action_at_27_by_27():
    network = qtopt.GraspingNetwork()
    maps = network.encode(np.zeros((1, 472, 472, 3), np.float32))
    assert maps.shape == (1, 27, 27, 64)
    assert network.score(maps, np.zeros((1, 2, 10), np.float32)).shape == (1, 2)
    assert network.head[0].kernel.shape[0] == 8 * 8 * 64
