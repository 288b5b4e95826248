"""The scale of novelty, on reaches towards the origin that are their own embeddings."""

import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.meta_learning import distances
from tensor2robot.predictors.novelty import measure_unit
from tensor2robot.specs.keys import NOVELTY_UNIT

STARTS = np.array([[0.9, 0.3], [-0.4, 0.8], [-0.7, -0.5], [0.2, -0.6], [0.5, 0.9]])
ORDINARY = np.random.default_rng(0).uniform(-1, 1, (200, 2))
FAR = np.array([[3, -3], [-3, 3], [-3, -3], [4, -1], [-1, 4]])


def reach(start, steps=10):
    states = [np.array(start, float)]
    for _ in range(steps - 1):
        states.append(states[-1] - np.clip(0.3 * states[-1], -0.5, 0.5))
    return np.array(states)


def score(episodes, states):
    """As a predictor does, for a learner whose embedding is the state."""
    points = np.concatenate(episodes)
    owners = np.repeat(np.arange(len(episodes)), list(map(len, episodes)))
    state = distances.fit_novelty(tf.constant(points, tf.float32), True)
    state[NOVELTY_UNIT] = measure_unit(points, owners)[0]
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


def test_a_graph_alone_takes_the_reach_from_the_mean():
    pair = tf.constant([[1.0, 1], [3, 1]])
    found = distances.score_novelty(distances.fit_novelty(pair, True), tf.constant([[5.0, 1]]))
    np.testing.assert_allclose(found, 2, rtol=1e-5)


def test_flicker_at_the_goal_does_not_make_the_demonstrations_look_like_corrections():
    random = np.random.default_rng(0)
    demos = [np.c_[reach(start, 20), random.normal(0, 0.02, (20, 40))] for start in STARTS]
    assert score(demos, np.pad(0.7 * ORDINARY, [(0, 0), (0, 40)])).max() < 1


def test_order_and_rest_change_little():
    random, expected = np.random.default_rng(1), score(DEMOS, FAR)
    shuffled = random.permutation(np.concatenate(DEMOS))
    np.testing.assert_allclose(score([shuffled], FAR), expected, rtol=1e-4)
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


def test_a_predictors_unit_ignores_repeats_and_waiting_and_a_distant_correction(tmp_path):
    def to_episode(states, wait=0):
        states = np.r_[np.repeat(states[:1], wait, 0), states]
        return {"state": states, "action": np.diff(states, axis=0, append=0.7 * states[-1:])}

    demos, far = [to_episode(demo) for demo in DEMOS], {"state": FAR[:3]}
    task = t2r.teach(demos, tmp_path / "task.tflite", verbose=False)
    expected = task.predict(far)["novelty"]
    for same in (demos + 3 * demos[:2], [to_episode(DEMOS[0], 300), *demos[1:]]):
        found = task.adapt_to_episodes(same).predict(far)["novelty"]
        np.testing.assert_allclose(found, expected, rtol=1e-3)
    corrected = task.add_episodes([to_episode(reach([4, 4], 16))])
    np.testing.assert_allclose(corrected.predict(far)["novelty"], expected, rtol=0.2)


def test_demonstrations_that_keep_together_have_a_narrower_unit():
    demos = [np.linspace([0, side], [10, side], 50) for side in (-0.2, -0.1, 0, 0.1, 0.2)]
    beside, far = score(demos, [[5, 0.6], [5, 2.5]])
    assert beside < 1 < far


def test_a_correction_from_just_where_it_became_unsure_leaves_the_unit():
    corrected = [*DEMOS, reach([1.7, -0.6])]
    assert score(DEMOS, [[1.7, -0.6]]) > 1
    np.testing.assert_allclose(score(corrected, FAR[1:3]), score(DEMOS, FAR[1:3]), rtol=0.1)
