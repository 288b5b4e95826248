"""The scale of novelty, on reaches towards the origin that are their own embeddings."""

import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.meta_learning import distances

STARTS = np.array([[0.9, 0.3], [-0.4, 0.8], [-0.7, -0.5], [0.2, -0.6], [0.5, 0.9]])
ORDINARY = np.random.default_rng(0).uniform(-1, 1, (200, 2))
FAR = np.array([[3, -3], [-3, 3], [-3, -3], [4, -1], [-1, 4]])


def reach(start, steps=10):
    states = [np.array(start, float)]
    for _ in range(steps - 1):
        states.append(states[-1] - np.clip(0.3 * states[-1], -0.5, 0.5))
    return np.array(states)


def score(episodes, states):
    state = distances.fit_novelty(tf.constant(np.concatenate(episodes), tf.float32), True)
    return distances.score_novelty(state, tf.constant(states, tf.float32)).numpy()


DEMOS = [reach(start) for start in STARTS]


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-3, 0), (1e3, 0), (1, 50)])
def test_new_episodes_are_known_and_other_regions_and_units_are_not(unit, origin):
    demos = [unit * demo + origin for demo in DEMOS]
    assert score(demos, unit * ORDINARY + origin).max() < 1
    assert score(demos, unit * FAR + origin).min() > 1.5
    assert score(demos, 100 * unit * STARTS + origin).min() > 30


def test_a_drift_from_one_demonstration_is_known():
    for demo in DEMOS:
        assert score([demo], demo + 0.1 * np.linalg.norm(demo[0])).max() < 1
        assert score([demo], [[demo[0, 1], -demo[0, 0]], *FAR]).min() > 1


def test_the_scale_of_two_samples_is_half_their_distance_to_within_rounding():
    for pair in np.random.default_rng(0).normal(size=(20, 2, 4)):
        np.testing.assert_allclose(score([pair], [2 * pair[1] - pair[0]]), 2, rtol=1e-5)


def test_order_repeats_and_rest_change_little():
    random, expected = np.random.default_rng(1), score(DEMOS, FAR)
    shuffled = random.permutation(np.concatenate(DEMOS))
    np.testing.assert_allclose(score([shuffled], FAR), expected, rtol=1e-4)
    np.testing.assert_allclose(score(DEMOS + 3 * DEMOS[:2], FAR), expected, rtol=1e-4)
    waiting = [np.repeat(DEMOS[0][:1], 300, 0), *DEMOS]
    np.testing.assert_allclose(score(waiting, FAR), expected, rtol=1e-4)
    resting = [reach(start, 150) + random.normal(0, 0.005, (150, 2)) for start in STARTS]
    np.testing.assert_allclose(score(resting, FAR), expected, rtol=0.1)


def test_a_distant_correction_makes_only_its_own_surroundings_known():
    corrected = [*DEMOS, reach([4, 4], 16)]
    assert score(corrected, [[4.2, 3.9]]) < 1 < score(DEMOS, [[4.2, 3.9]])
    np.testing.assert_allclose(score(corrected, FAR[:3]), score(DEMOS, FAR[:3]), rtol=0.2)
    assert score(corrected, FAR).min() > 1


def test_every_sample_is_known_however_many_there_are():
    states = np.random.default_rng(0).normal(size=(5000, 2))
    states[1234] = 100
    assert score([states], states[1230:1240]).max() < 1e-3
