import logging
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.checkpoints import (
    default_init_from_checkpoint_fn,
    files,
    find_checkpoint,
    latest_checkpoint,
    list_checkpoints,
    restore_model,
    save_model,
)
from tensor2robot.errors import CheckpointError
from tensor2robot.preprocessors import NoOpPreprocessor
from tests.support.toys import Reach

pytestmark = pytest.mark.both_engines


class Stateful(NoOpPreprocessor):
    state = None

    def get_state(self):
        return {"state": self.state}

    def set_state(self, state):
        self.state = state["state"]


def stack(*sizes):
    def network():
        return keras.Sequential([keras.layers.Dense(size) for size in sizes])

    return Reach(network, action_size=sizes[-1], preprocessor_cls=Stateful)


def values(model):
    return {path: variable.numpy() for path, variable in model.named_variables.items()}


@pytest.fixture(scope="module")
def source():
    model = stack(4, 2)
    model.preprocessor.state = [1.5, "é"]
    return model


@pytest.mark.parametrize("name", ["run", "rate [0.1] é"])
def test_a_model_and_its_preprocessor_come_back(source, tmp_path, name):
    save_model(source, tmp_path / name, 7)
    model = stack(4, 2)
    assert restore_model(model, tmp_path / name) == 7
    np.testing.assert_equal(values(model), values(source))
    assert model.preprocessor.state == [1.5, "é"]


def test_averages_are_restored_unless_declined(tmp_path):
    model = stack(2)
    ones = {path: np.ones_like(value) for path, value in values(model).items()}
    averages = {"dense/bias": np.full(2, 3, np.float32)}
    files.write_checkpoint(tmp_path, files.Contents(1, ones, averages))
    for averaged, bias in ((True, 3), (False, 1)):
        restore_model(model, tmp_path, averaged)
        np.testing.assert_equal(values(model), {**ones, "dense/bias": [bias, bias]})


def test_checkpoints_are_found_by_step_and_by_any_of_their_files(source, tmp_path):
    assert latest_checkpoint(tmp_path / "absent") is None
    with pytest.raises(CheckpointError, match="found none"):
        find_checkpoint(tmp_path)
    ten, nine = save_model(source, tmp_path, 10), save_model(source, tmp_path, 9)
    assert list_checkpoints(tmp_path) == [nine, ten] and find_checkpoint(tmp_path) == ten
    assert find_checkpoint(f"{nine.path}.index") == find_checkpoint(nine.path) == nine
    with pytest.raises(CheckpointError, match=r"steps \[9, 10\]"):
        find_checkpoint(tmp_path / "model.ckpt-11")


def test_what_a_killed_writer_left_is_unseen_and_then_removed(source, tmp_path):
    whole = save_model(source, tmp_path, 1)
    before = set(os.listdir(tmp_path))
    (tmp_path / ".partial-1.index").touch()
    (tmp_path / "model.ckpt-2.data-00000-of-00001").touch()
    assert latest_checkpoint(tmp_path) == whole
    files.remove_leftovers(tmp_path)
    assert set(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-5], lambda data: data[:20] + b"????" + data[24:]],
    ids=["empty", "cut", "changed"],
)
def test_damage_names_the_file_and_the_checkpoint_before(source, tmp_path, suffix, damage):
    save_model(source, tmp_path, 1)
    save_model(source, tmp_path, 2)
    path = tmp_path / f"model.ckpt-2.{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"(?s){path} is damaged.*model.ckpt-1"):
        restore_model(source, tmp_path)


def test_a_newer_format_is_refused(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 2)
        save_model(source, tmp_path)
    with pytest.raises(CheckpointError, match=r"found 2. Upgrade"):
        restore_model(source, tmp_path)


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ((4, 3), r"dense_1/bias: expected float32\[3\], found float32\[2\]"),
        ((4, 2, 2), "dense_2/kernel: .* missing"),
        ((4,), "dense_1/kernel: in the checkpoint, but not in the model"),
    ],
)
def test_a_different_model_is_refused_and_left_unchanged(source, tmp_path, sizes, cause):
    save_model(source, tmp_path)
    model = stack(*sizes)
    before = values(model)
    with pytest.raises(CheckpointError, match=cause):
        restore_model(model, tmp_path)
    np.testing.assert_equal(values(model), before)


def test_a_tf1_saver_checkpoint_is_read_by_name(source, tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        arrays = {"global_step": np.int64(12), "dense/bias/Adam": np.zeros(4)}
        with tf.__internal__.eager_context.eager_mode():
            arrays |= values(source)
        variables = {name: tf.Variable(value) for name, value in arrays.items()}
        session.run([variable.initializer for variable in variables.values()])
        tf.compat.v1.train.Saver(variables).save(session, str(tmp_path / "model.ckpt"), 12)
    model = stack(4, 2)
    assert restore_model(model, tmp_path) == 12
    np.testing.assert_equal(values(model), values(source))


def test_a_whole_warm_start_brings_the_preprocessor_too(source, tmp_path):
    model = stack(4, 2)
    assert default_init_from_checkpoint_fn(model, save_model(source, tmp_path)) == {}
    np.testing.assert_equal(values(model), values(source))
    assert model.preprocessor.state == source.preprocessor.state


def test_a_partial_warm_start_must_be_allowed_and_reports_what_it_skipped(source, tmp_path, caplog):
    save_model(source, tmp_path)
    model = stack(4, 3)
    with pytest.raises(CheckpointError, match=r"(?s)dense_1/kernel.*allow_partial_restore"):
        default_init_from_checkpoint_fn(model, tmp_path)
    with caplog.at_level(logging.INFO, "tensor2robot"):
        skipped = default_init_from_checkpoint_fn(model, tmp_path, True, lambda p: "kernel" in p)
    assert set(skipped) == {"dense/bias", "dense_1/kernel", "dense_1/bias"}
    assert "skipped dense_1/kernel: expected float32[4, 3], found float32[4, 2]" in caplog.text
    np.testing.assert_equal(values(model)["dense/kernel"], values(source)["dense/kernel"])
    assert model.preprocessor.state is None


def test_a_warm_start_that_sets_nothing_is_refused(source, tmp_path):
    with pytest.raises(CheckpointError, match="would set no variable"):
        default_init_from_checkpoint_fn(stack(5), save_model(source, tmp_path), True)
