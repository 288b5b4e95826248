"""What the data means, and its labels' ranges, go from training through the checkpoint."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.checkpoints import files
from tensor2robot.errors import DataError
from tensor2robot.meta_learning import KernelLearner, TaskInputGenerator, TaskModel
from tensor2robot.models import TPUT2RModelWrapper
from tensor2robot.specs import Description, Part
from tensor2robot.training import meaning
from tests.support.jobs import ACTIONS, STATES, Rows, linear, saved, train

ARM = Description(fps=30, columns={"action": ["pan", "elbow"]})
ENGINES = ["default", pytest.param("estimator", marks=pytest.mark.estimator)]


class Described(Rows):
    def __init__(self, description, **kwargs):
        super().__init__(**kwargs)
        self._meaning = description

    def describe(self):
        return self._meaning


def action_range(model):
    known = model.description.ranges["action"]
    return {"action": [list(known.low), list(known.high)]}


def range_of(*arrays):
    rows = np.concatenate(arrays)
    return [rows.min(0).tolist(), rows.max(0).tolist()]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_resumed_run_adds_to_what_the_checkpoint_knows(tmp_path, engine):
    train(linear(), tmp_path, 6, Described(ARM), engine=engine)
    more = Description(columns={"state": ["x", "y", "z"]})
    train(linear(), tmp_path, 8, Described(more, actions=ACTIONS + 5), engine=engine)
    bare = linear()
    wrapper = TPUT2RModelWrapper(bare)
    t2r.restore_model(wrapper, tmp_path)
    assert bare.description == wrapper.description
    assert dataclasses.replace(bare.description, ranges={}) == ARM.fill(more)
    assert action_range(bare) == {"action": range_of(ACTIONS, ACTIONS + 5)}


def test_data_that_means_something_else_is_refused(tmp_path):
    train(linear(), tmp_path, 1, Described(ARM))
    slower = Described(Description(fps=10))
    with pytest.raises(DataError, match=r"training data.*30 steps a second, found 10"):
        train(linear(), tmp_path, 2, slower)
    with pytest.raises(DataError, match=r"evaluation set 'eval'.*found 10"):
        train(linear(), tmp_path, 2, Described(ARM), evaluation=slower)


def test_a_checkpoint_with_no_description_opens(tmp_path):
    train(linear(), tmp_path, 1)
    contents = saved(tmp_path)
    older = {k: v for k, v in contents.metadata.items() if k != "description"}
    files.write_checkpoint(tmp_path, dataclasses.replace(contents, metadata=older))
    model = linear()
    t2r.restore_model(model, tmp_path)
    assert model.description == Description()


class Chunked(t2r.GeneralRegressionModel):
    def __init__(self):
        super().__init__(
            {"image": t2r.ExtendedTensorSpec((8, 8, 3), "float32", "image", data_format="jpeg")},
            {
                "action": t2r.ExtendedTensorSpec((3, 2), "float32", "action"),
                "chunk_mask": t2r.ExtendedTensorSpec((3,), "float32", "chunk_mask"),
            },
            episode_window=t2r.EpisodeWindow(chunk=3),
        )


def measure(model, generator):
    generator.set_specification_from_model(model, "train")
    meaning.learn_from_data(model, generator, 5, seed=0)
    return action_range(model)


@pytest.mark.parametrize("limit", [meaning.MAX_RECORD_SAMPLES, 20])
def test_records_are_measured_from_end_to_end_with_no_picture_decoded(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(meaning, "MAX_RECORD_SAMPLES", limit)
    monkeypatch.setattr(meaning, "_RECORDS_AT_ONCE", 10)
    with t2r.EpisodeWriter(tmp_path) as writer:
        for level in (1, 2, 3):
            actions = np.tile(np.float32([level, -level]), (10, 1))
            writer.start_episode()
            writer.add_steps({"image": np.zeros((10, 8, 8, 3), np.uint8), "action": actions})
            writer.end_episode()
    for decoder in ("decode_jpeg", "decode_image"):
        monkeypatch.delattr(tf.io, decoder)
    generator = t2r.DefaultRecordInputGenerator(str(tmp_path), batch_size=2)
    assert measure(Chunked(), generator) == {"action": [[1, -3], [3, -1]]}


def test_masked_steps_are_left_out_and_global_randomness_is_kept():
    def samples():
        np.random.random()
        labels = {"action": [[1, 2], [3, 4], [0, 99]], "chunk_mask": [1, 1, 0]}
        yield {"image": np.zeros((8, 8, 3), np.uint8)}, labels

    np.random.seed(0)
    ranges = measure(Chunked(), t2r.GeneratorInputGenerator(samples, 2))
    assert ranges == {"action": [[1, 2], [3, 4]]}
    assert np.random.random() == np.random.RandomState(0).random()
    assert measure(linear(), Rows(STATES[:20], ACTIONS[:20])) == {"action": range_of(ACTIONS[:20])}


@pytest.mark.parametrize("adapts", [False, True])
def test_a_model_trains_on_one_spelling_of_each_angle_and_knows_its_steps(tmp_path, adapts):
    target = Part(1, "angle", "deg", "target", "joint")
    description = Description(parts={"joint": [Part(1, "angle", "deg")], "action": [target]})
    angles = np.linspace(170, 188, 10)[:, None]
    with t2r.EpisodeWriter(tmp_path, description=description) as writer:
        for _ in range(2):
            writer.start_episode("turn")
            writer.add_steps(
                {"joint": (angles + 180) % 360 - 180, "action": (angles + 182) % 360 - 180}
            )
            writer.end_episode()
    model = t2r.GeneralRegressionModel({"joint": {"shape": [1]}}, {"action": {"shape": [1]}}, [2])
    generator = t2r.DefaultRecordInputGenerator(str(tmp_path), batch_size=20)
    if adapts:
        model, generator = (
            TaskModel(model, KernelLearner()),
            TaskInputGenerator(tmp_path, batch_size=1),
        )
    low, high = np.ravel(measure(model, generator)["action"])
    assert (high - low, model.description.ranges["action"].step) == (18, (2,))
    meaning.connect(model, generator, "train")
    features, labels = next(iter(generator.create_dataset_input_fn("train")()))
    assert all(
        np.ptp(values) <= 18
        for values in (labels["action"], *(v for k, v in features.items() if "mask" not in k))
    )
