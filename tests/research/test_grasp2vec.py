import numpy as np
import pytest

from tensor2robot import randomness
from tensor2robot.errors import ConfigError
from tensor2robot.research import grasp2vec
from tensor2robot.research.grasp2vec import scoring
from tensor2robot.research.grasp2vec.grasps import draw_things, grasp_in_turn
from tensor2robot.research.grasp2vec.scoring import score_lifting
from tensor2robot.specs import make_random_numpy
from tests.support import small

PRE, GOAL, POST = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)


@pytest.mark.parametrize("is_clipped", [False, True])
def test_the_n_pairs_loss_matches_its_formula(is_clipped):
    change = np.maximum(PRE - POST, 0) if is_clipped else PRE - POST
    odds = np.exp(change @ GOAL.T)
    norms = 0.0005 * ((change**2).sum(1).mean() + (GOAL**2).sum(1).mean())
    expected = sum(norms - np.log(odds.diagonal() / odds.sum(axis)).mean() for axis in (0, 1))
    np.testing.assert_allclose(grasp2vec.NPairsLoss(PRE, GOAL, POST, is_clipped), expected, 1e-5)


def test_a_cosine_scale_adds_the_n_pairs_loss_of_unit_vectors():
    change, goal = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (PRE - POST, GOAL))
    added = grasp2vec.NPairsLoss(change, goal, 0 * POST, scale=7.0, regularization=0.0)
    found = grasp2vec.NPairsLoss(PRE, GOAL, POST, cosine_scale=7.0)
    np.testing.assert_allclose(found, grasp2vec.NPairsLoss(PRE, GOAL, POST) + added, 1e-5)


def test_the_arithmetic_losses_count_only_the_masked_examples():
    mask, change, goal = np.float32([1, 0, 0, 1]), (PRE - POST)[[0, 3]], GOAL[[0, 3]]
    squares = np.square(change - goal).sum(1).mean()
    cosines = (change * goal).sum(1) / np.linalg.norm(change, axis=1) / np.linalg.norm(goal, axis=1)
    np.testing.assert_allclose(grasp2vec.L2ArithmeticLoss(PRE, GOAL, POST, mask), squares, 1e-5)
    found = grasp2vec.CosineArithmeticLoss(PRE, GOAL, POST, mask)
    np.testing.assert_allclose(found, 1 - cosines.mean(), 1e-5)


def test_the_triplet_loss_of_perfect_orthogonal_embeddings_is_the_margin_less_two():
    goal = np.eye(4, 5, dtype=np.float32)
    np.testing.assert_allclose(grasp2vec.TripletLoss(POST + 3 * goal, goal, POST), 1, atol=1e-4)
    model = small.grasp_2_vec(embedding_loss_fn=grasp2vec.TripletLoss)
    assert model.compute_gradients(*small.batch(model)).loss > 0


def test_both_scenes_get_the_same_crop_and_flip():
    preprocessor = small.grasp_2_vec().preprocessor
    features = make_random_numpy(preprocessor.get_in_feature_specification("train"), batch_size=16)
    features.postgrasp_image = features.pregrasp_image
    with randomness.seed_scope(0):
        found, centred = (preprocessor.preprocess(features, None, m)[0] for m in ("train", "eval"))
    np.testing.assert_array_equal(found.pregrasp_image, found.postgrasp_image)
    assert np.any(found.pregrasp_image != centred.pregrasp_image)


def test_scores_are_perfect_for_the_truth_and_nothing_for_a_constant():
    random = np.random.default_rng(0)
    grasps = list(grasp_in_turn(draw_things("validation", 4, random), random, 3, 57, 25))
    assert len(grasps) == 3
    for grasp in grasps:
        changed = (grasp.images["pregrasp_image"] != grasp.images["postgrasp_image"]).any(-1)
        assert grasp.mask.sum() > 20 and changed[grasp.mask].mean() > 0.9
    truth = scoring.Embedded(np.eye(3), np.eye(3), np.array([grasp.mask for grasp in grasps]))
    constant = scoring.Embedded(*(np.ones_like(part) for part in truth))
    for embedded, expected in [(truth, [True] * 3), (constant, [False] * 3)]:
        assert scoring.score_retrieval(embedded, grasps, 3, 0) == expected
        assert scoring.score_localization(embedded, grasps) == expected
    with pytest.raises(ConfigError, match="20 different objects"):
        scoring.score_retrieval(truth, grasps, 20, 0)
    assert score_lifting(scoring.embed_outlines, grasps, 0) == [True] * 3
    others = [grasp._replace(held=(grasp.held + 1) % 4) for grasp in grasps]
    assert score_lifting(scoring.embed_outlines, others, 0) == [False] * 3
