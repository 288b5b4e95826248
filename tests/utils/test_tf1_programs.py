"""Calls as programs for the TF1 library make them: in graphs, and on lists of images."""

import collections

import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.errors import SpecError
from tensor2robot.preprocessors import image_transformations as transformations
from tensor2robot.randomness import seed_scope
from tensor2robot.utils import tensorspec_utils as utils

pytestmark = pytest.mark.both_engines
v1, Spec = tf.compat.v1, utils.ExtendedTensorSpec


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


def test_graph_names_are_kept(session):
    specs = {"a": Spec(1, tf.float32, "arm/grip"), "b": Spec(1, tf.float32, "_Tür offen")}
    made = utils.make_placeholders(specs)
    assert [made[key].op.name for key in "ab"] == ["arm/grip", "T_r_offen"]
    assert Spec.from_tensor(made["a"]).name == "arm/grip"
    assert Spec.from_tensor(made["a"], "other").name == "other"


def test_specs_survive_their_protocol_buffers():
    struct = utils.TensorSpecStruct(
        arm={"joints": Spec([None, 7], tf.float32, "q", is_optional=True, dataset_key="d")},
        camera=Spec([4, 4, 3], tf.uint8, data_format="png"),
        ids=Spec(3, tf.int64, varlen_default_value=0),
        plain=tf.TensorSpec([], tf.string),
    )
    found = utils.TensorSpecStruct.from_serialized_proto(struct.to_proto().SerializeToString())
    assert t2r.specs.specs_to_json(found) == t2r.specs.specs_to_json(struct)
    one = Spec.from_serialized_proto(struct.camera.to_proto().SerializeToString())
    assert repr(one) == repr(struct.camera)


def test_pipelines_have_one_shot_iterators_in_a_graph(session, test_data):
    path = str(test_data / "camera.tfrecord")
    features = collections.namedtuple("Features", "state")(
        Spec((32, 32, 3), tf.uint8, "image", data_format="jpeg")
    )
    labels = {"position": Spec(2, tf.float32, "position")}
    records = tf.data.TFRecordDataset(path).batch(2, drop_remainder=True)
    parsed = records.map(t2r.data.create_parse_tf_example_fn(features, labels))
    squeezed = parsed.map(t2r.data.create_compress_fn(features, labels, quality=100))
    datasets = [
        parsed,
        squeezed.map(t2r.data.create_decompress_fn(features, labels)),
    ]
    first, *others = session.run([v1.data.make_one_shot_iterator(d).get_next() for d in datasets])
    assert first[0].state.shape == (2, 32, 32, 3)
    for found, found_labels in others:
        np.testing.assert_array_equal(found_labels.position, first[1].position)
        assert np.abs(found.state.astype(int) - first[0].state).mean() < 3


def test_lists_of_any_length_are_padded_in_a_graph(session, tmp_path):
    pixels = np.full((4, 4, 3), 300, np.uint16)
    png = session.run(tf.io.encode_png(pixels))
    with tf.io.TFRecordWriter(path := str(tmp_path / "lists.tfrecord")) as writer:
        for count in (1, 2):
            example = tf.train.Example()
            example.features.feature["ids"].int64_list.value.extend(range(count))
            example.features.feature["frames"].bytes_list.value.extend([png] * count)
            writer.write(example.SerializeToString())
    specs = utils.TensorSpecStruct(
        ids=Spec(3, tf.int64, "ids", varlen_default_value=3.0),
        frames=Spec((3, 4, 4, 3), tf.uint16, "frames", data_format="png", varlen_default_value=0.0),
    )
    dataset = tf.data.TFRecordDataset(path).batch(2).map(t2r.data.create_parse_tf_example_fn(specs))
    found = session.run(v1.data.make_one_shot_iterator(dataset).get_next())
    assert found.ids.tolist() == [[0, 3, 3], [0, 1, 3]]
    assert found.frames[:, :, 0, 0, 0].tolist() == [[300, 0, 0], [300, 300, 0]]


CHANGES = {
    "RandomCropImages": ((6, 6, 3), (4, 4)),
    "CenterCropImages": ((6, 6, 3), (4, 4)),
    "ApplyRandomFlips": (),
    "ApplyPhotometricImageDistortions": (True, 0.1, True),
    "ApplyDepthImageDistortions": (0.0, 1.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_image_changes_alike_in_every_form(name):
    image = np.random.default_rng(0).uniform(0.3, 0.7, (6, 6, 3))

    def change(images):
        with seed_scope(3):
            return getattr(transformations, name)(images, *CHANGES[name])

    expected = change([image[None]])[0][0]
    assert not np.array_equal(expected, image)
    for found in (change(image), change(image[None])[0], *change([image, tf.constant(image)])):
        np.testing.assert_array_equal(found, expected)


def test_a_single_image_is_cropped_around_its_pixel():
    image = np.arange(36.0).reshape(6, 6, 1)
    [crop] = transformations.CustomCropImages([image], (6, 6, 1), (2, 2), [[2, 4]])
    np.testing.assert_array_equal(crop, image[1:3, 3:5])


def test_images_and_batches_in_one_list_are_refused():
    with pytest.raises(SpecError, match="or else batches"):
        transformations.ApplyRandomFlips([np.zeros((4, 4, 3)), np.zeros((2, 4, 4, 3))])
