import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.data import read_episodes
from tensor2robot.meta_learning import MAMLModel
from tensor2robot.meta_learning.tasks import (
    CONDITION_MASK,
    INFERENCE_MASK,
    TaskDataset,
    TaskInputGenerator,
)
from tensor2robot.specs import EpisodeWindow, TensorSpecStruct
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tests.meta_learning.tasks import scenes
from tests.meta_learning.tasks.scenes import CONDITION, INFERENCE, assert_same, batches, length_of
from tests.support.toys import Reach

SIZES = {"num_condition_samples_per_task": 2, "num_inference_samples_per_task": 1, "batch_size": 2}
ARRAYS = {f"t{t}": [scenes.steps(t, e, length_of(t, e)) for e in range(4)] for t in range(3)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scenes.write_episodes(tmp_path_factory.mktemp("episodes"))


def episodes_in(batch, task):
    """The real steps of a task's two condition episodes and its inference episode."""
    joints = [*np.split(batch[CONDITION][task], 2), batch[INFERENCE][task]]
    masks = [*np.split(batch[CONDITION_MASK][task], 2), batch[INFERENCE_MASK][task]]
    return [steps[mask].astype(int) for steps, mask in zip(joints, masks, strict=True)]


def test_the_sides_are_whole_and_different_episodes_of_one_task(folder):
    model = scenes.meta_model(
        scenes.STATE | {"camera": Spec((8, 8, 3), tf.uint8, data_format="png")}
    )
    found = batches(TaskInputGenerator(folder, max_cache_bytes=0, **SIZES), 8, model)
    assert len({batch[INFERENCE].shape for batch in found}) > 1
    for batch in found:
        for episodes in (episodes_in(batch, 0), episodes_in(batch, 1)):
            ids = {tuple(steps[0, :2]) for steps in episodes}
            assert (len(ids), len({task for task, _ in ids})) == (3, 1)
            for steps in episodes:
                expected = ARRAYS[f"t{steps[0, 0]}"][steps[0, 1]][0]["joints"]
                np.testing.assert_array_equal(steps, expected)
        brightness = (1 + batch[CONDITION][..., 2]) * batch[CONDITION_MASK]
        np.testing.assert_array_equal(batch["condition/features/camera"][..., 0, 0, 0], brightness)


def test_a_cap_draws_steps_in_order_from_anywhere_and_fixed_padding_gives_static_shapes():
    generator = TaskInputGenerator(
        arrays=ARRAYS, max_steps_per_episode=3, pad_to_fixed_size=True, **SIZES
    )
    seen = set()
    for batch in batches(generator, 20):
        for steps in episodes_in(batch, 0):
            assert len(steps) == min(3, length_of(*steps[0, :2]))
            assert (np.diff(steps[:, 2]) > 0).all()
            seen |= set(steps[:, 2])
    assert seen == set(range(6))
    features, _ = generator.create_dataset("train").element_spec
    assert (features[CONDITION].shape, features[INFERENCE_MASK].shape) == ((2, 6, 3), (2, 3))


def test_episodes_that_all_fill_the_cap_need_no_masks():
    generator = TaskInputGenerator(arrays=ARRAYS, max_steps_per_episode=2, **SIZES)
    generator.set_specification_from_model(scenes.meta_model(), "train")
    features, _ = generator.create_dataset("train").element_spec
    assert features[CONDITION].shape == (2, 4, 3)
    assert CONDITION_MASK not in features


@pytest.mark.slow
def test_windows_are_cut_before_steps_are_drawn(folder):
    features = {"joints": Spec((2, 3), tf.float32)}
    labels = {"action": Spec((3, 2), tf.float32), "chunk_mask": Spec(3, tf.float32)}
    window = EpisodeWindow(history=2, chunk=3)
    model, sizes = scenes.meta_model(features, labels, episode_window=window), SIZES
    sizes = sizes | {"max_steps_per_episode": 3, "max_cache_bytes": 0}
    found = batches(TaskInputGenerator(folder, **sizes), 3, model)
    assert_same(found, batches(TaskInputGenerator(arrays=ARRAYS, **sizes), 3, model))
    cached = TaskInputGenerator(folder, **sizes | {"max_cache_bytes": 2**20})
    assert_same(found, batches(cached, 3, model))

    episodes = list(TaskDataset(folder).read("t1", features, labels, window))
    for (read, read_labels), (steps, actions) in zip(episodes, ARRAYS["t1"], strict=True):
        np.testing.assert_array_equal(read.joints, window.window_features(steps)["joints"])
        assert_same(dict(read_labels), window.window_labels(actions))


def test_a_sequence_model_gets_each_episode_as_one_sample(folder):
    class Recurrent(Reach):
        def get_feature_specification(self, mode):
            return TensorSpecStruct(joints=Spec(3, tf.float32, is_sequence=True))

        def get_label_specification(self, mode):
            return None

    [batch] = batches(TaskInputGenerator(folder, **SIZES), 1, MAMLModel(Recurrent()))
    task, episode, _ = np.moveaxis(batch[CONDITION][:, :, 0], -1, 0)
    np.testing.assert_array_equal(batch[f"{CONDITION}_length"], length_of(task, episode))


@pytest.mark.slow
def test_padding_changes_no_loss_gradient_or_batch_statistic_and_nothing_retraces():
    model = scenes.meta_model(normalization="batch")
    model.build()

    def dataset(**arguments):
        generator = TaskInputGenerator(arrays=ARRAYS, **SIZES, **arguments)
        generator.set_specification_from_model(model, "train")
        return generator.create_dataset_input_fn("train")()

    dynamic, fixed = dataset(), dataset(pad_to_fixed_size=True)
    step = tf.function(model.compute_gradients, dynamic.element_spec, autograph=False)
    shapes = []
    for tight, (features, labels) in zip(dynamic.take(4), fixed, strict=False):
        for struct in (features, labels):
            for key in (key for key in struct if not key.endswith("mask")):
                mask = features[CONDITION_MASK if key.startswith("condition") else INFERENCE_MASK]
                struct[key] = tf.where(mask[..., None], struct[key], np.nan)
        expected = step(*tight)
        assert expected.updates and np.isfinite(expected.loss)
        assert_same(step(features, labels), expected)
        shapes.append(tight[1].action.shape != labels.action.shape)
    assert any(shapes)
    assert step.experimental_get_tracing_count() == 1


def test_rlds_episodes_group_by_their_instruction(samples):
    path, action = samples / "bridge_dataset", {"action": Spec(7, tf.float32)}
    expected = {}
    for episode in read_episodes(path, action).as_numpy_iterator():
        expected.setdefault(episode["task"].decode(), []).append(episode["action"])
    expected.pop("", None)
    dataset = TaskDataset(path)
    assert {name: dataset.count(name) for name in dataset.names} == {
        name: len(episodes) for name, episodes in expected.items()
    }
    name = max(dataset.names, key=dataset.count)
    assert_same([features.action for features, _ in dataset.read(name, action)], expected[name])
