"""The experiment of `meta_learning/experiments/README.md`, run as its reader would."""

import sys

import gin
import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.experiments import collect_episodes, run_imitation
from tests.support.docs import code_blocks

PAGE = "../meta_learning/experiments/README.md"


@pytest.fixture(scope="module")
def reach(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reach")
    (folder / "reach.py").write_text(code_blocks(PAGE, "python")[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        with gin.config.interactive_mode():
            module = __import__("reach")
        yield module.Reach
    del sys.modules["reach"]


def test_collecting_resumes_in_the_middle_of_a_task(reach, tmp_path):
    def collected():
        collect_episodes(tmp_path, reach("train"), None, 0, num_tasks=2)
        return [episode["hand"] for episode in t2r.read_episodes(tmp_path)]

    whole = collected()
    for path in sorted(tmp_path.glob("episode-*"))[2:]:
        path.unlink()
    np.testing.assert_array_equal(collected(), whole)
    assert len(whole) == 6


def test_an_environment_that_never_says_success_is_refused_before_training(reach, tmp_path):
    class Silent(reach):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": True}

    with pytest.raises(ConfigError, match=r"'success' in each step's info, found \['is_success'\]"):
        run_imitation(tmp_path, 0, env_cls=Silent, model=None)
    assert not list(tmp_path.iterdir())
