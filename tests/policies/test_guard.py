import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensor2robot.errors import NoActionError
from tensor2robot.policies import CEMPolicy, RegressionPolicy
from tensor2robot.policies.chunks import BackgroundPlayer
from tensor2robot.specs import Description, Part
from tensor2robot.specs.description import Range
from tensor2robot.specs.window import EpisodeWindow
from tests.support.fakes import FunctionPredictor, spec

ARM = [
    Part(1, control="target", observation="state"),
    Part(1, control="change"),
    Part(1, "binary", control="target", observation="state", start=1),
]
RANGE = Range([10, -1, 0], [20, 1, 8], [15, 0, 4], [2, 0, 8])


def make_predictor(function, parts=ARM, known=RANGE, chunk=None):
    shape = (*([chunk] if chunk else []), len(known.low))
    predictor = FunctionPredictor(
        function, {"state": spec(2)}, EpisodeWindow(chunk=chunk), {"action": spec(*shape)}
    )
    predictor.description = Description(parts={"action": parts}, ranges={"action": known})
    return predictor


def always(action, novelty=0.0):
    return lambda batch: {"action": np.array([action], float), "novelty": np.array([novelty])}


def test_an_action_stays_in_range_and_within_a_step_of_the_pose():
    policy = RegressionPolicy(make_predictor(always([194, -194, 3])))
    assert policy.SelectAction([12, 8]).tolist() == pytest.approx([14.2, -1.2, 0])
    assert policy.SelectAction([20, 8]).tolist() == pytest.approx([21, -1.2, 0])
    free = RegressionPolicy(make_predictor(always([194, -194, 3])), margin=np.inf)
    assert free.SelectAction([12, 8]).tolist() == [194, -194, 0]


def test_an_unsure_policy_holds_as_the_description_says():
    predictor = make_predictor(always([13, 1, 8], novelty=5))
    policy = RegressionPolicy(predictor)
    assert (policy.SelectAction([12, 7.5]).tolist(), policy.status) == ([12, 0, 8], "unsure")
    predictor.function = always([13, 1, 8])
    policy.SelectAction([12, 5])
    predictor.function = always([19, 1, 0], novelty=5)
    assert policy.SelectAction([12.5, 6]).tolist() == [13, 0, 8]  # It neither sags nor lets go.
    policy.drop_plan()
    assert policy.SelectAction([18, 0.5]).tolist() == [18, 0, 0]


@pytest.mark.parametrize("novelty", [0, 5])
def test_a_wild_pose_is_neither_held_nor_stepped_from(novelty):
    with pytest.raises(NoActionError, match="present pose is 6"):
        RegressionPolicy(make_predictor(always([13, 1, 8], novelty))).SelectAction([65535, 0])


def test_a_model_with_no_novelty_notices_other_units():
    predictor = make_predictor(
        lambda batch: batch["state"], [Part(2, control="change")], Range([-1, -1], [1, 1], [0, 0])
    )
    predictor.description = predictor.description.fill(
        Description(ranges={"state": predictor.description.ranges["action"]})
    )
    policy = RegressionPolicy(predictor)
    assert (
        policy.SelectAction([0.5, 2]).tolist() == pytest.approx([0.5, 1.2])
        and policy.novelty is None
    )
    assert (policy.SelectAction([500, -300]).tolist(), policy.status) == ([0, 0], "unsure")


def test_cem_with_no_action_space_searches_where_its_data_was():
    critic = FunctionPredictor(lambda b: {"q_predicted": b["action"][:, 0]}, {"action": spec(1)})
    critic.description = Description(ranges={"action": Range([100], [110], [105])})
    assert 110 <= CEMPolicy(critic, seed=0).SelectAction({}).item() <= 111


@given(
    st.integers(0, 2**31),
    st.sampled_from([1e-3, 1, 1e3]),
    st.sampled_from([0, 7, -500]),
    st.sampled_from(["rad", "deg"]),
    st.sampled_from(
        [{}, {"replan_every": 2}, {"blend": 0.0}, {"blend": -0.5}, {"background": True}]
    ),
)
def test_every_action_is_finite_and_within_its_bounds(seed, scale, offset, unit, timing):
    random, turn = np.random.default_rng(seed), Part(1, "angle", unit).turn
    parts = [
        Part(1, control="target", observation="state"),
        Part(1, "angle", unit, "target", "state", 1),
        Part(4, "quaternion_wxyz", control="change"),
        Part(1, "binary"),
    ]
    low, high = scale * offset, scale * (offset + 1)
    known = Range(
        [low, 0.4 * turn, 0.9, -0.2, -0.2, -0.2, 2],
        [high, 0.6 * turn, 1, 0.2, 0.2, 0.2, 5],
        [low, 0.5 * turn, 1, 0, 0, 0, 3],
        [0.1 * scale, 0.02 * turn, 0, 0, 0, 0, 0],
    )

    def predict(batch):
        wild = random.normal(size=(1, 4, 7)) * 10.0 ** random.integers(-2, 6)
        return {"action": wild, "novelty": np.array([2.0 * (len(predictor.calls) % 5 == 0)])}

    predictor = make_predictor(predict, parts, known, chunk=4)
    policy = RegressionPolicy(predictor, **timing)
    for _ in range(12):
        pose = np.float32(
            [random.uniform(low, high), turn * (random.uniform(0.4, 0.6) + random.integers(-1, 2))]
        )
        action = policy.SelectAction(pose)
        assert np.isfinite(action).all() and action[6] in (2, 5)
        assert low - 0.101 * scale <= action[0] <= high + 0.101 * scale
        assert np.linalg.norm(action[2:6]) == pytest.approx(1) and action[2] > 0.8
        if policy.status == "acting":
            assert (np.abs(action[:2] - pose) <= [0.111 * scale, 0.0221 * turn]).all()


@given(st.integers(0, 2**31))
def test_a_join_stays_between_the_two_plans(seed):
    random, player = np.random.default_rng(seed), BackgroundPlayer(6, 1, 4)
    player.parts = [Part(1), Part(1, "angle"), Part(1, "binary")]
    for _ in range(8):
        chunk = np.c_[random.random(6), random.choice([-3.1, 3.1], 6), random.integers(2, size=6)]
        player.add(chunk)
        for _ in range(random.integers(1, 4)):
            value, angle, gripper = player.pop()
            assert 0 <= value <= 1 and np.cos(angle) < -0.99 and gripper in (0, 1)
