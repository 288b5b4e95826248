import json

import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.checkpoints import save_model
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.meta_learning.tasks import (
    FunctionTaskInputGenerator,
    TaskDataset,
    TaskInputGenerator,
    TaskSplit,
    load_task_split,
)
from tensor2robot.meta_learning.tasks.pools import draw_distinct
from tensor2robot.preprocessors import NormalizingPreprocessor
from tensor2robot.randomness import seed_scope
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tests.meta_learning.tasks import scenes
from tests.meta_learning.tasks.scenes import CONDITION, INFERENCE, assert_same, batches
from tests.support.toys import Reach

COUNTS = {0: 5, 1: 9, 2: 6, 3: 5}
SIZES = {"num_condition_samples_per_task": 3, "num_inference_samples_per_task": 2, "batch_size": 3}
ARRAYS = {f"t{task}": scenes.samples(task, count) for task, count in COUNTS.items()}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return scenes.write_records(tmp_path_factory.mktemp("a b") / "all.tfrecord", COUNTS)


@pytest.fixture(scope="module")
def stream(records):
    return batches(TaskInputGenerator(records, **SIZES), 40, seed=1)


def tasks_in(found):
    return [int(task) for batch in found for task in batch[CONDITION][:, 0, 0]]


@pytest.mark.parametrize("largest", [4, 10_000], ids=["ranked", "looped"])
def test_every_ordered_choice_is_equally_likely(largest):
    with seed_scope(0):
        picks = draw_distinct(tf.fill([12_000], 4), 3, largest).numpy()
    choices, counts = np.unique(picks, axis=0, return_counts=True)
    assert len(choices) == 24
    assert all(len(set(choice)) == 3 and set(choice) < {0, 1, 2, 3} for choice in choices)
    assert counts.min() > 420 and counts.max() < 580


def test_each_task_has_its_own_records_and_its_sides_share_none(stream):
    seen = set()
    for batch in stream:
        joints = np.concatenate([batch[CONDITION], batch[INFERENCE]], 1)
        assert joints.shape == (3, 5, 3)
        assert len(set(joints[:, 0, 0])) == 3
        for task in joints:
            assert (len(set(task[:, 0])), len(set(task[:, 1]))) == (1, 5)
        np.testing.assert_array_equal(batch["condition/labels/action"], batch[CONDITION][..., :2])
        np.testing.assert_array_equal(batch["action"], batch[INFERENCE][..., :2])
        seen |= set(map(tuple, batch["action"].reshape(-1, 2)))
    assert seen == {(task, record) for task in COUNTS for record in range(COUNTS[task])}


def test_batch_n_depends_on_the_seed_and_n_alone(stream):
    generator = TaskInputGenerator(arrays=ARRAYS, **SIZES)
    assert_same(batches(generator, 3, seed=1, start_step=37), stream[37:])
    assert tasks_in(batches(generator, 5, seed=2)) != tasks_in(stream[:5])


def test_a_file_for_each_task_streams_the_same_batches_whatever_its_compression(tmp_path, stream):
    for task, compression in zip(COUNTS, (None, "GZIP", "ZLIB", None), strict=True):
        scenes.write_records(tmp_path / f"t{task}.tfrecord", {task: COUNTS[task]}, compression)
    twice = [tmp_path, tmp_path / "t0.tfrecord"]
    assert TaskDataset(twice, None).names == list(ARRAYS)
    generator = TaskInputGenerator(twice, None, max_cache_bytes=0, **SIZES)
    assert_same(batches(generator, 5, seed=1), stream[:5])

    scenes.write_records(tmp_path / "t0.tfrecord", {7: 5})
    with pytest.raises(tf.errors.OpError) as failure:
        batches(generator, 5, seed=1)
    assert "has changed since it was indexed" in str(generator.explain_failure(failure.value))


@pytest.mark.both_engines
@pytest.mark.parametrize("max_cache_bytes", [0, 2**20])
def test_a_graph_gets_the_same_batches(records, stream, max_cache_bytes):
    generator = TaskInputGenerator(records, max_cache_bytes=max_cache_bytes, **SIZES)
    generator.set_specification_from_model(scenes.meta_model(), "train")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        dataset = generator.create_dataset_input_fn("train")({"seed": 1})
        iterator = tf.compat.v1.data.make_initializable_iterator(dataset)
        session.run(iterator.initializer)
        features, labels = session.run(iterator.get_next())
    assert_same(dict(features | labels), stream[0])


def test_evaluation_is_finite_and_takes_the_tasks_in_turn():
    generator = TaskInputGenerator(arrays=ARRAYS, num_eval_batches=4, **SIZES)
    assert tasks_in(batches(generator, mode="eval")) == [0, 1, 2, 3] * 3


def test_a_data_set_lists_and_reads_its_tasks(records):
    dataset = TaskDataset(records, "task_id")
    assert {name: dataset.count(name) for name in dataset.names} == {"0": 5, "1": 9, "2": 6, "3": 5}
    read = [labels.action.tolist() for _, labels in dataset.read("2", scenes.STATE, scenes.ACTION)]
    assert read == [[[2, record]] for record in range(6)]


def test_a_split_is_seeded_disjoint_and_blind_to_order():
    names = [f"t{number}" for number in range(20)]
    subsets = TaskSplit(validation=3, test=["t1", "t2"]).divide(names)
    assert [len(subsets[key]) for key in ("train", "validation", "test")] == [15, 3, 2]
    assert sorted(name for subset in subsets.values() for name in subset) == sorted(names)
    assert TaskSplit(validation=3, test=["t2", "t1"]).divide(names[::-1]) == subsets
    assert TaskSplit(validation=3, test=["t1", "t2"], seed=1).divide(names) != subsets
    assert (
        TaskSplit(train=2, test=4).divide(names)["test"] == TaskSplit(test=4).divide(names)["test"]
    )


def test_a_run_keeps_its_split_and_fits_to_training_tasks_alone(tmp_path, caplog):
    def prepared(arrays, split):
        generator = TaskInputGenerator(arrays=arrays, split=split, **SIZES)
        generator.prepare(str(tmp_path))
        return generator

    prepared(ARRAYS, TaskSplit(validation=1, test=1))
    saved = {key: {int(n[1]) for n in names} for key, names in load_task_split(tmp_path).items()}
    grown = ARRAYS | {f"t{task}": scenes.samples(task, 5) for task in range(4, 9)}
    generator = prepared(grown, TaskSplit(validation=1, test=1))
    assert "newer than the split" in caplog.text
    assert set(tasks_in(batches(generator, mode="eval"))) == saved["validation"]
    model = scenes.meta_model(preprocessor_cls=NormalizingPreprocessor)
    assert set(tasks_in(batches(generator, 4, model))) == saved["train"]

    model.preprocessor.fit(generator.fit_batches())
    joints = np.concatenate([ARRAYS[f"t{task}"][0]["joints"] for task in saved["train"]])
    offset = model.preprocessor.get_state()["features"]["joints"]["offset"]
    np.testing.assert_allclose(offset, joints.mean(0), rtol=1e-6)

    with pytest.raises(ConfigError, match=r"split with another TaskSplit\.test"):
        prepared(ARRAYS, TaskSplit(validation=1, test=2))
    with pytest.raises(ConfigError, match="would mix the train and validation and test tasks"):
        prepared(ARRAYS, None)
    (tmp_path / "task_split.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(DataError, match="format version 1 or older"):
        load_task_split(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"task_key": "tsk"}, DataError, "record 0: expected the key 'tsk'.*Did you mean 'task'"),
        ({"num_condition_samples_per_task": 5}, DataError, r"expected 6 .*'t0' has 5.*skip_small"),
        ({"split": TaskSplit(test=["t22"])}, DataError, "no task 't22'.*Did you mean 't2'"),
        ({"split": TaskSplit(test=4)}, ConfigError, "expected 5 tasks or more, found 4"),
        ({"split": TaskSplit}, ConfigError, r"write @TaskSplit\(\)"),
        ({"arrays": ARRAYS}, ConfigError, "file_patterns or arrays, found both"),
        ({"num_inference_samples_per_task": 0}, ConfigError, "expected 1 or more, found 0"),
    ],
)
def test_bad_settings_are_named(records, arguments, error, message):
    with pytest.raises(error, match=message):
        batches(TaskInputGenerator(records, **arguments), 1)


def test_misuses_are_named(records):
    with pytest.raises(ConfigError, match="expected a meta model, found Reach"):
        batches(TaskInputGenerator(records), 1, Reach())
    with pytest.raises(ConfigError, match="expected validation tasks"):
        batches(TaskInputGenerator(records, split=TaskSplit(test=1)), mode="eval")
    with pytest.raises(ConfigError, match="each task once, found 't1'"):
        TaskSplit(train=["t1"], test=["t1"])
    with pytest.raises(
        DataError,
        match=r"(?s)Task 't0'.*expected float32\[4\] after a batch axis, found float32\[5,3",
    ):
        batches(
            TaskInputGenerator(arrays=ARRAYS), 1, scenes.meta_model({"joints": Spec(4, "float32")})
        )


def test_small_tasks_can_be_skipped(caplog):
    generator = TaskInputGenerator(
        arrays=ARRAYS, num_condition_samples_per_task=5, skip_small_tasks=True
    )
    assert set(tasks_in(batches(generator, 1))) == {1, 2}
    assert "Skipping 2 of 4 tasks" in caplog.text


def test_a_damaged_or_mismatched_record_is_named(tmp_path):
    path = tmp_path / "all.tfrecord"
    scenes.write_records(path, {0: 3})
    data = bytearray(path.read_bytes())
    data[-10] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"all\.tfrecord, record 2: corrupt"):
        batches(TaskInputGenerator(path), 1)

    scenes.write_records(path, {0: 3})
    examples = [tf.train.Example.FromString(r.numpy()) for r in tf.data.TFRecordDataset(str(path))]
    examples[1].features.feature["joints"].float_list.value.pop()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for example in examples:
            writer.write(example.SerializeToString())
    with pytest.raises(DataError, match=r"(?s)all\.tfrecord, record 1.*joints"):
        batches(TaskInputGenerator(path), 1)


def test_a_function_gives_seeded_tasks_condition_first():
    def task(rng, num_samples):
        return scenes.samples(rng.integers(10**6), num_samples)

    generator = FunctionTaskInputGenerator(task, **SIZES)
    found = batches(generator, 3, seed=1)
    assert len(set(tasks_in(found))) == 9
    np.testing.assert_array_equal(found[0]["action"][..., 1], [[3, 4]] * 3)
    assert_same(batches(generator, 1, seed=1, start_step=2), found[2:])
    assert not set(tasks_in(batches(generator, mode="eval", seed=1))) & set(tasks_in(found))
    with pytest.raises(DataError, match="expected 2 samples, found 7"):
        batches(FunctionTaskInputGenerator(lambda *_: scenes.samples(0, 7)), 1)


def test_a_run_that_was_trained_with_no_split_cannot_gain_one(tmp_path):
    (model := scenes.meta_model()).build()
    save_model(model, tmp_path, 0)
    with pytest.raises(ConfigError, match="held no task out"):
        TaskInputGenerator(arrays=ARRAYS, split=TaskSplit(test=1), **SIZES).prepare(str(tmp_path))
