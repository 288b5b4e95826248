import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.data import RecordWriter
from tensor2robot.errors import DataError, SpecError
from tensor2robot.meta_learning.tasks import FewShotInputGenerator, TaskSplit
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tests.meta_learning.tasks.scenes import assert_same, batches, meta_model

IMAGE = {"image": Spec((2, 2, 1), tf.float32, data_format="png")}
ONE_HOT = {"label": Spec(3, tf.float32)}


def drawing(character, writer):
    """Only the top left pixel is 255, so it tells the rotation."""
    return np.uint8([[255, 100 + character], [writer, 50]])[..., None]


CLASSES = {f"c{c}": ({"image": [drawing(c, w) for w in range(4)]}, None) for c in range(6)}


def identify(image):
    """Returns ((character, turns), writer)."""
    [turns] = [k for k in range(4) if np.rot90(image, -k)[0, 0, 0] == 255]
    upright = np.rot90(image, -turns)[..., 0]
    assert upright[1, 1] == 50
    return (int(upright[0, 1]) - 100, turns), int(upright[1, 0])


def draw(count, labels=ONE_HOT, mode="train", **arguments):
    source = {} if "file_patterns" in arguments else {"arrays": CLASSES}
    arguments = {"num_ways": 3, "num_shots": 2, "batch_size": 8, **source, **arguments}
    return batches(FewShotInputGenerator(**arguments), count, meta_model(IMAGE, labels), mode)


def classes_in(found):
    images = np.concatenate([batch["inference/features/image"] for batch in found])
    return {identify(image)[0] for image in images.reshape(-1, 2, 2, 1)}


@pytest.mark.both_engines
def test_labels_name_the_same_classes_on_both_sides_and_are_shuffled():
    pairs, first_labels = set(), set()
    for batch in draw(6):
        images = np.concatenate(
            [batch[f"{s}/features/image"] for s in ("condition", "inference")], 1
        )
        labels = np.concatenate([batch["condition/labels/label"], batch["label"]], 1)
        np.testing.assert_array_equal(batch["condition/labels/label"].sum(1), 2)
        np.testing.assert_array_equal(batch["label"].sum(1), 1)
        for task_images, numbers in zip(images, labels.argmax(-1), strict=True):
            drawings = [identify(image) for image in task_images]
            assert len(set(drawings)) == 9
            meanings = {(c, number) for (c, _), number in zip(drawings, numbers, strict=True)}
            assert len(meanings) == len({c for c, _ in meanings}) == 3
            pairs |= meanings
        first_labels |= set(batch["label"][:, 0].argmax(-1))
    assert len(pairs) == 6 * 3
    assert first_labels == {0, 1, 2}


def test_an_integer_label_is_the_one_hot_labels_position():
    [numbers], [one_hot] = draw(1, {"label": Spec((), tf.int32)}), draw(1)
    assert numbers["label"].dtype == np.int32
    np.testing.assert_array_equal(numbers["label"], one_hot["label"].argmax(-1))


def test_rotations_are_classes_that_stay_on_their_side_of_the_split():
    arguments = {"rotations": True, "split": TaskSplit(["c0", "c1"], ["c5"])}
    assert classes_in(draw(4, **arguments)) == {(c, turns) for c in (0, 1) for turns in range(4)}
    assert classes_in(draw(1, mode="eval", **arguments)) == {(5, turns) for turns in range(4)}


@pytest.mark.slow
def test_records_read_by_offset_give_the_same_batches(tmp_path):
    path = tmp_path / "drawings.tfrecord"
    with RecordWriter(path, IMAGE | {"class": Spec((), tf.string)}) as writer:
        for name, (features, _) in CLASSES.items():
            for image in features["image"]:
                writer.write({"image": image, "class": name})
    found = draw(4, file_patterns=path, max_cache_bytes=0, rotations=True)
    assert_same(found, draw(4, rotations=True))


def test_bad_settings_are_named():
    with pytest.raises(SpecError, match=r"expected float\[2\] or an integer.*found float32\[3\]"):
        draw(1, num_ways=2)
    with pytest.raises(DataError, match="expected 3 classes or more to draw from, found 2"):
        draw(1, split=TaskSplit(test=4))
    with pytest.raises(DataError, match=r"expected 5 samples.*'c0' has 4"):
        draw(1, num_queries=3)
