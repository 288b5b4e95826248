import time

import pytest
import tensorflow as tf
from tensorflow.python.framework import config

from tensor2robot.errors import ConfigError
from tensor2robot.training import inputs
from tests.support.jobs import Events, Rows, linear, train


class Slow(Rows):
    def create_dataset(self, mode, params=None):
        def wait(*batch):
            with tf.control_dependencies([tf.numpy_function(lambda: time.sleep(0.05), [], [])]):
                return tf.nest.map_structure(tf.identity, batch)

        return super().create_dataset(mode, params).map(wait)


def test_waiting_for_data_is_said_once_and_only_when_it_takes_most_of_the_time(caplog):
    watch = inputs.InputWatch("Camera")
    for _ in range(50):
        watch.add(0.1, 1.0)
    assert not caplog.text
    for _ in range(100):
        watch.add(0.9, 1.0)
    assert caplog.text.count("waiting for data from Camera") == 1


@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_each_call_reports_its_wait_for_data(tmp_path, monkeypatch, jit_compile):
    calls = []
    monkeypatch.setattr(inputs.InputWatch, "add", lambda self, *times: calls.append(times))
    train(linear(), tmp_path, 3, Slow(), jit_compile=jit_compile, steps_per_call=1)
    assert len(calls) == 2 and all(0 < waited <= total for waited, total in calls)


@pytest.mark.both_engines
def test_a_profile_covers_the_steps_asked_for(tmp_path, engine):
    events = Events()
    train(linear(), tmp_path, 40, hooks=[events], profile_steps=(13, 17), engine=engine)
    assert {13, 17} <= set(events.steps)
    [profile] = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    assert profile.stat().st_size
    with pytest.raises(ConfigError, match="profile_steps: expected a first and a later step"):
        train(linear(), tmp_path, 40, profile_steps=10)


def test_training_runs_where_determinism_forbids_the_clock(tmp_path):
    config.enable_op_determinism()
    try:
        assert train(linear(), tmp_path, 2, jit_compile=False).step == 2
    finally:
        config.disable_op_determinism()
