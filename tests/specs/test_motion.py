import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensor2robot.errors import ConfigError, DataError, SpecError
from tensor2robot.specs import ArraySpec, Camera, Description, Part, motion
from tensor2robot.specs.description import change_columns
from tensor2robot.specs.inference import infer_parts

POSE = [
    Part(1, "angle"),
    Part(1, "angle", "deg"),
    Part(4, "quaternion_xyzw"),
    Part(3, "rotation_vector"),
]


@pytest.mark.parametrize(
    ("spec", "value", "expected"),
    [
        (ArraySpec((), "int32"), 1.0, 1),
        (ArraySpec((), "float32"), 1e300, "too large"),
        (ArraySpec((2,), "float32"), np.ma.masked_array([1, 2], [0, 1]), "masked"),
        (ArraySpec((1, 1, 1), "uint8", data_format="png"), np.uint16([[[9]]]), "uint8 pixels"),
        (ArraySpec((1, 1, 1), "float32", data_format="png"), np.uint8([[[204]]]), 0.8),
        (ArraySpec((1, 1, 1), "float32"), np.uint8([[[204]]]), "Scale the pixels"),
    ],
)
def test_values_are_checked_by_one_rule(spec, value, expected):
    if isinstance(expected, str):
        with pytest.raises(SpecError, match=expected):
            spec.convert(value)
    else:
        assert spec.convert(value).item() == pytest.approx(expected)


@given(st.integers(0, 2**31), st.integers(-3, 3))
def test_every_spelling_of_a_pose_is_aligned_to_one(seed, turns):
    random = np.random.default_rng(seed)
    pose = motion.normalize_quaternions(random.uniform(-1, 1, 9), POSE)
    other = pose + np.r_[2 * np.pi * turns, 360 * turns, np.zeros(7)]
    other[2:6] *= -1
    other[6:] *= 1 + 2 * np.pi * turns / np.linalg.norm(pose[6:])
    np.testing.assert_allclose(motion.align(other, pose, POSE), pose, atol=1e-9)


def test_a_mix_goes_the_short_way_and_leaves_a_gripper_open_or_closed():
    parts = [Part(1, "angle", "deg"), Part(1, "binary"), Part(1)]
    mixed = motion.mix([np.array([170.0, 0, 0]), np.array([-170.0, 1, 4])], np.array([1, 3]), parts)
    assert mixed.tolist() == [185, 1, 3]


@pytest.mark.parametrize(
    ("angles", "low", "high"), [([175, -175, 170], 170, 185), (range(-170, 171, 5), -170, 170)]
)
def test_an_angles_wrap_lies_where_the_data_never_went(angles, low, high):
    rows = {"joint": np.array(angles, float)[:, None, None]}
    found = motion.measure_ranges(rows, {}, Description(parts={"joint": [Part(1, "angle", "deg")]}))
    assert (found["joint"].low, found["joint"].high) == ((low,), (high,))


def simulate(control, name="joints"):
    """An arm with two moving joints and an idle one, which lags behind what it is told."""
    random, actions, observations = np.random.default_rng(0), [], []
    for _ in range(3):
        goals = 40 + 30 * np.sin(np.linspace(0, 5, 60)[:, None] + random.uniform(0, 6, 3)) * [
            1,
            1,
            0,
        ]
        joints = [goals[0]]
        for goal in goals[:-1]:
            joints.append(joints[-1] + 0.5 * (goal - joints[-1]))
        actions.append(goals if control == "target" else goals - joints)
        observations.append({name: np.array(joints)})
    return infer_parts(actions, observations, Description())


def test_targets_and_changes_are_told_apart():
    assert simulate("target") == [Part(3, control="target", observation="joints")]
    assert {part.control for part in simulate("change")} == {"change"}
    assert simulate("target", name="last_action") == [Part(3)]


def test_nothing_is_inferred_where_either_reading_would_explain_the_data():
    states = [np.array([[1.0, -2.0]]) * n * 0.7 ** np.arange(15)[:, None] for n in (1, -2)]
    found = infer_parts([0.7 * s for s in states], [{"x": s} for s in states], Description())
    assert found == [Part(2)]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Description(fps=15), "rate of 30"),
        (Description(columns={"q": ["a", "c"]}), "to have the columns"),
        (Description(parts={"q": [Part(2, control="change")]}), "column 0"),
        (Description(cameras={"eye": Camera((4, 4), turn=180)}), "same flags"),
    ],
)
def test_data_that_means_something_else_is_refused(other, message):
    ours = Description(
        30, {"q": ["a", "b"]}, {"q": [Part(2, control="target")]}, {"eye": Camera((8, 8))}
    )
    assert Description.from_json(ours.to_json()) == ours and not ours.column_orders(ours, "Ours")
    with pytest.raises(DataError, match=message):
        other.column_orders(ours, "Theirs")


def test_parts_are_checked_and_cut():
    with pytest.raises(ConfigError, match="size of 4"):
        Description(parts={"q": [{"size": 3, "kind": "quaternion_xyzw"}]})
    found = change_columns([Part(5, control="target", observation="q")], 1, 2, kind="angle")
    assert [(p.size, p.kind, p.start) for p in found] == [
        (1, "vector", 0),
        (2, "angle", 1),
        (2, "vector", 3),
    ]


def test_padding_is_what_openpis_clients_do():
    tools = pytest.importorskip("openpi_client.image_tools")
    frame = np.random.default_rng(0).integers(256, size=(48, 70, 3), dtype=np.uint8)
    found = Camera((48, 70), turn=180, resize="pad").prepare(frame, (32, 32))
    np.testing.assert_array_equal(found, tools.resize_with_pad(frame[::-1, ::-1], 32, 32))


def test_only_a_column_of_sensor_noise_is_taken_for_idle():
    # Radians with an encoder's last bit, then metres beside degrees.
    scales = motion.find_idle_scales(np.array([0, 1.569]), np.array([0.6, 5e-5]), np.array([9, 2]))
    assert scales.tolist() == [0, 0.6]
    assert not motion.find_idle_scales(
        np.array([0.4, 10]), np.array([0.05, 50]), np.array([9, 9])
    ).any()
