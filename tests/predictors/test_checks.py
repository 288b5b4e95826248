import numpy as np
import pytest

from tensor2robot.errors import NonFiniteError, SpecError
from tensor2robot.export.arrays import input_specs
from tensor2robot.predictors.checks import InputChecker

SPECS = {
    "arm/joints": {"shape": [3], "dtype": "float32", "name": "q"},
    "image": {"shape": [2, 2, 3], "dtype": "uint8", "data_format": "jpeg"},
    "mode": {"shape": [], "dtype": "int32"},
    "debug": {"shape": [1], "dtype": "float32", "is_optional": True},
}
GOOD = {
    "arm/joints": np.ones(3, np.float32),
    "image": np.ones((2, 2, 3), np.uint8),
    "mode": np.array(1, np.int32),
}
check = InputChecker(input_specs(SPECS), "The features")


@pytest.mark.parametrize(
    "values",
    [
        GOOD,
        {**GOOD, "unknown": "ignored"},
        {"arm": {"joints": np.ones(3)}, "image": GOOD["image"].tolist(), "mode": 1.0},
    ],
)
def test_one_sample_gets_a_batch_axis_and_the_specs_dtypes(values):
    batch, is_single = check(values)
    assert is_single
    assert {k: (v.dtype, v.tolist()) for k, v in batch.items()} == {
        k: (v.dtype, [v.tolist()]) for k, v in GOOD.items()
    }


@pytest.mark.parametrize("size", [0, 1, 3])
def test_a_batch_stays_a_batch(size):
    batch, is_single = check({key: np.repeat(value[None], size, 0) for key, value in GOOD.items()})
    assert not is_single
    assert batch["arm/joints"].shape == (size, 3)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("arm/joints", np.ones(4, np.float32), r"expected float32\[3\].* found float32\[4\]"),
        ("arm/joints", np.ones((1, 3), np.float32), "one batch size"),
        ("arm/joints", [1e300, 0, 0], "too large for float32"),
        ("arm/joints", [[1, 2, 3], [4]], "different lengths"),
        ("arm/joints", ["1", "2", "3"], "found string"),
        ("arm/joints", np.ones(3, complex), "found complex"),
        ("arm/joints", np.ma.masked_equal([0.0, 1, 2], 1), "masked"),
        ("image", np.ones((2, 2, 3), np.float32), "camera's uint8 pixels"),
        ("image", np.ones((2, 2, 3), np.uint16), "camera's uint8 pixels"),
        ("image", np.full((2, 2, 3), 256), "cannot hold"),
        ("mode", 1.5, "cannot hold"),
        ("mode", np.nan, "cannot hold"),
        ("mode", None, "missing"),
    ],
)
def test_a_value_that_would_be_misread_is_refused(key, value, message):
    with pytest.raises(SpecError, match=message):
        check({**GOOD, key: value})


def test_one_error_lists_every_mismatch_with_hints():
    with pytest.raises(SpecError) as raised:
        check({"q": np.ones(3), "images": GOOD["image"], "mode": [[1]]})
    _, joints, image, mode = str(raised.value).splitlines()
    assert "'q' is its key in records" in joints
    assert "Did you mean 'images'" in image
    assert "found int64[1,1]" in mode


@pytest.mark.parametrize("value", [np.float32([0, np.nan, 0]), [0, -np.inf, 0]])
def test_a_non_finite_input_is_named(value):
    with pytest.raises(NonFiniteError, match=r"'arm/joints'.* at \[1\]"):
        check({**GOOD, "arm/joints": value})


def test_sequence_lengths_default_to_the_whole_and_cannot_exceed_it():
    specs = input_specs({"path": {"shape": [2], "dtype": "float32", "is_sequence": True}})
    check = InputChecker(specs, "The features")
    assert check({"path": np.ones((2, 5, 2))})[0]["path_length"].tolist() == [5, 5]
    with pytest.raises(SpecError, match=r"expected up to \[5\], found \[6\]"):
        check({"path": np.ones((5, 2)), "path_length": 6})
