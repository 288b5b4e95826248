import itertools

import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import layers
from tensor2robot.errors import SpecError
from tensor2robot.layers.sequences import causal_softmax

pytestmark = pytest.mark.both_engines
RANDOM = np.random.default_rng(0)
STEPS = RANDOM.normal(size=(2, 8, 3)).astype(np.float32)


def test_a_causal_convolution_reads_the_present_and_a_dilation_before():
    conv = layers.CausalConv(dilation_rate=3, filters=2)
    found = conv(STEPS)
    before, now = np.split(conv.dense.kernel.numpy(), 2)
    expected = STEPS @ now
    expected[:, 3:] += STEPS[:, :-3] @ before
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "create", [lambda: layers.TCBlock(8, 4), lambda: layers.AttentionBlock(4, 5)]
)
def test_a_step_depends_on_all_before_it_and_none_after(create):
    block = create()
    plain = block(STEPS).numpy()
    np.testing.assert_array_equal(plain[..., :3], STEPS)
    for step in range(8):
        changed = STEPS + np.eye(8, dtype=np.float32)[step, :, None]
        moved = (block(changed).numpy() != plain).any((0, 2))
        assert moved.tolist() == [t >= step for t in range(8)]


def test_the_masked_softmax_is_over_the_past():
    logits = RANDOM.normal(size=(4, 4)).astype(np.float32)
    weights = np.tril(np.exp(logits))
    found = causal_softmax(tf.constant(logits))
    np.testing.assert_allclose(found, weights / weights.sum(1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("mode", ["temporal_conv", "temporal_conv_avg_after", "mean"])
def test_only_the_mean_embedding_ignores_the_order_of_steps(mode):
    embed = layers.TemporalEmbedding(5, kernel_size=3, combine_mode=mode)
    assert embed(STEPS).shape == (2, 5)
    assert np.allclose(embed(STEPS), embed(STEPS[:, ::-1]), atol=1e-5) == (mode == "mean")


def test_an_episode_shorter_than_the_convolution_is_refused():
    with pytest.raises(SpecError, match="at least 10 steps, found 8"):
        layers.TemporalEmbedding(5)(STEPS)


def test_every_task_anchors_the_contrastive_losses():
    first, second = (0.3 * RANDOM.normal(size=(2, 4, 2, 3))).astype(np.float32)
    labels = np.array([0, 1, 1, 2])
    a, b, same = first.mean(1), second.mean(1), labels[:, None] == labels
    distance = np.linalg.norm(a[:, None] - b, axis=-1)
    expected = {
        "contrastive": np.where(same, distance, np.maximum(1 - distance, 0)) ** 2,
        "cross_entropy": np.log1p(np.exp(np.where(same, -2, 2) * (a @ b.T))),
    }
    for mode, losses in expected.items():
        found = layers.compute_embedding_contrastive_loss(first, second, labels, mode)
        np.testing.assert_allclose(found, losses.mean(), rtol=1e-5)


def test_the_triplet_loss_picks_semihard_negatives():
    points, labels = RANDOM.normal(size=(8, 2)).astype(np.float32), np.arange(8) % 3
    squares, losses = np.square(points[:, None] - points).sum(-1), []
    for a, p in itertools.permutations(range(8), 2):
        if labels[a] == labels[p]:
            negatives = squares[a, labels != labels[a]]
            chosen = min(negatives[negatives > squares[a, p]], default=negatives.max())
            losses.append(max(0, 1 + squares[a, p] - chosen))
    found = layers.triplet_semihard_loss(labels, points)
    np.testing.assert_allclose(found, np.mean(losses), rtol=1e-5)
