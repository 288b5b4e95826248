import numpy as np
import pytest

from tensor2robot.errors import T2RError
from tensor2robot.rollouts import summarize
from tensor2robot.rollouts.reports import describe_rate, wilson_interval


@pytest.mark.parametrize(
    ("n", "t"), [(2, 12.706), (3, 4.303), (4, 3.182), (11, 2.228), (101, 1.984)]
)
def test_numbers_get_students_interval(n, t):
    values = np.random.default_rng(n).normal(size=n)
    expected = {"mean": values.mean(), "ci95": t * values.std(ddof=1) / n**0.5, "n": n}
    assert summarize(values) == pytest.approx(expected, rel=2e-3)


def test_successes_get_wilsons_interval_which_is_never_empty():
    assert wilson_interval(0.8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert summarize([True] * 20) == pytest.approx({"mean": 1, "ci95": 0.1611, "n": 20}, abs=1e-4)
    assert describe_rate(summarize(i < 8 for i in range(10))) == "80% (49% to 94%)"


def test_one_number_has_no_interval():
    assert summarize([3]) == {"mean": 3, "ci95": None, "n": 1}


@pytest.mark.parametrize("values", [[], [1, np.nan], ["a"], [[1, 2]]])
def test_what_has_no_mean_is_refused(values):
    with pytest.raises(T2RError, match="summarize"):
        summarize(values)
