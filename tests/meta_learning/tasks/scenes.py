"""Data whose values say where they came from: a state is (task, record, step)."""

import itertools

import numpy as np
import tensorflow as tf

from tensor2robot.data import EpisodeWriter, RecordWriter
from tensor2robot.meta_learning import MAMLModel
from tensor2robot.models import GeneralRegressionModel
from tensor2robot.specs import ExtendedTensorSpec as Spec

STATE, ACTION = {"joints": Spec(3, tf.float32)}, {"action": Spec(2, tf.float32)}
CONDITION, INFERENCE = "condition/features/joints", "inference/features/joints"


def steps(task, record, length=1):
    joints = np.float32([[task, record, step] for step in range(length)])
    return {"joints": joints}, {"action": joints[:, :2] + joints[:, 2:]}


def samples(task, count):
    joints = np.float32([[task, record, 0] for record in range(count)])
    return {"joints": joints}, {"action": joints[:, :2]}


def write_records(path, counts, compression=None):
    """`counts` maps a task's number to its number of records. Tasks are interleaved."""
    specs = STATE | {"task": Spec((), tf.string), "task_id": Spec((), tf.int64)}
    with RecordWriter(path, specs, ACTION, compression) as writer:
        for record, task in itertools.product(range(max(counts.values())), counts):
            if record < counts[task]:
                features = {"joints": [task, record, 0], "task": f"t{task}", "task_id": task}
                writer.write(features, {"action": [task, record]})
    return str(path)


def length_of(task, episode):
    return 2 + (task + 2 * episode) % 5


def write_episodes(folder, tasks=3, episodes=4):
    with EpisodeWriter(folder, image_format="png") as writer:
        for episode, task in itertools.product(range(episodes), range(tasks)):
            writer.start_episode(task=f"t{task}")
            features, labels = steps(task, episode, length_of(task, episode))
            for joints, action in zip(features["joints"], labels["action"], strict=True):
                camera = np.full((8, 8, 3), 1 + joints[2], np.uint8)
                writer.add_step({"joints": joints, "action": action, "camera": camera})
            writer.end_episode()
    return str(folder)


def meta_model(features=STATE, labels=ACTION, **kwargs):
    return MAMLModel(GeneralRegressionModel(features, labels, hidden_sizes=[4], **kwargs))


def batches(generator, count=None, model=None, mode="train", **params):
    """The first batches, each as one flat dict of arrays."""
    generator.set_specification_from_model(model or meta_model(), mode)
    dataset = generator.create_dataset(mode, params).take(count or -1)
    return [dict(features | labels) for features, labels in dataset.as_numpy_iterator()]


def assert_same(found, expected):
    tf.nest.map_structure(np.testing.assert_array_equal, found, expected)
