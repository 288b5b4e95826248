import shlex
from pathlib import Path

import gin
import numpy as np
import pytest

from tensor2robot import load_predictor, read_dataset
from tensor2robot.bin import t2r
from tensor2robot.specs import convert_to_tensorspecstruct
from tests.support.docs import code_blocks


@pytest.mark.slow
def test_the_bridge_guide_ends_in_a_policy_that_beats_the_mean(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bridge_dataset").symlink_to(samples / "bridge_dataset")
    Path("bridge.gin").write_text(*code_blocks("data.md", "gin"))
    for command in "".join(code_blocks("data.md", "console")).splitlines():
        gin.clear_config()
        assert t2r.run(shlex.split(command)[1:]) == 0, command
    policy = load_predictor("exports/bridge")
    frames, states = np.zeros((1, 2, 64, 64, 3), np.uint8), np.zeros((1, 2, 7), np.float32)
    assert policy.predict({"image": frames, "state": states})["action"].shape == (1, 4, 7)

    bound = gin.get_bindings("GeneralRegressionModel")
    specs = [convert_to_tensorspecstruct(bound[key]) for key in ("feature_spec", "label_spec")]
    specs[0].image = specs[0].image.replace(dtype="uint8")
    dataset = read_dataset("bridge_dataset", *specs, 250, episode_window=bound["episode_window"])
    ((features, labels),) = dataset.as_numpy_iterator()
    error = np.square(policy.predict(features)["action"] - labels["action"]).mean()
    assert error < 0.5 * labels["action"].var(axis=(0, 1)).mean()
