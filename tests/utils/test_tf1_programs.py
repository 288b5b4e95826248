"""Calls as programs for the TF1 library make them: by its paths, and in graphs."""

import collections
import importlib

import gin
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot._tf1_paths import OLD_MODULES
from tensor2robot.errors import DataError, ExportError, SpecError
from tensor2robot.preprocessors import image_transformations as transformations
from tensor2robot.randomness import seed_scope
from tensor2robot.utils import tensorspec_utils as utils
from tensor2robot.utils import tfdata

pytestmark = pytest.mark.both_engines
v1, Spec = tf.compat.v1, utils.ExtendedTensorSpec


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


def test_every_old_path_holds_todays_objects():
    for path, homes in OLD_MODULES.items():
        module = importlib.import_module(f"tensor2robot.{path}")
        for home, names in homes.items():
            for name in names.split():
                today = getattr(importlib.import_module(f"tensor2robot.{home}"), name)
                assert getattr(module, name) is today, f"{path}.{name}"


def test_old_paths_import_in_every_way_and_others_do_not():
    from tensor2robot.hooks import td3
    from tensor2robot.policies.policies import CEMPolicy

    assert (td3.TD3Hooks, CEMPolicy) == (t2r.training.TD3Hooks, t2r.policies.CEMPolicy)
    gin.parse_config("import tensor2robot.input_generators.default_input_generator")
    for name in ("tensor2robot.hooks.absent", "hooks.td3"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)


def test_graph_names_are_kept(session):
    specs = {"a": Spec(1, tf.float32, "arm/grip"), "b": Spec(1, tf.float32, "_Tür offen")}
    made = utils.make_placeholders(specs)
    assert [made[key].op.name for key in "ab"] == ["arm/grip", "T_r_offen"]
    assert Spec.from_tensor(made["a"]).name == "arm/grip"
    assert Spec.from_tensor(made["a"], "other").name == "other"


def test_two_outputs_of_one_op_are_no_clash_of_names(session):
    specs = utils.tensorspec_from_tensors(tf.split(tf.zeros(3), [1, 2]))
    assert [spec.shape for spec in utils.flatten_spec_structure(specs).values()] == [[1], [2]]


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


def test_assets_are_written_and_read(tmp_path):
    from tensor2robot.proto import t2r_pb2

    assets, path = t2r_pb2.T2RAssets(global_step=7), tmp_path / utils.T2R_ASSETS_FILENAME
    assets.feature_spec.CopyFrom(utils.TensorSpecStruct(x=Spec(3, tf.float32)).to_proto())
    utils.write_t2r_assets_to_file(assets, path)
    assert utils.load_t2r_assets_to_file(path) == assets
    path.write_text("{}")
    with pytest.raises(ExportError, match="expected T2RAssets"):
        utils.load_t2r_assets_to_file(path)


def test_the_tf1_librarys_own_assets_are_read(samples):
    (path,) = (samples / "tf1_library").rglob(utils.T2R_ASSETS_FILENAME)
    specs = utils.TensorSpecStruct.from_proto(utils.load_t2r_assets_to_file(path).feature_spec)
    assert (specs.x.name, specs.x.shape, specs.x.dtype) == ("measured_position", [3], tf.float32)


def test_specs_become_a_parsers_features():
    features, specs = utils.tensorspec_to_feature_dict(
        [
            Spec([4, 4, 3], tf.uint8, "image", data_format="jpeg"),
            Spec([2, 4, 4, 3], tf.uint8, "pair", data_format="jpeg"),
            Spec(2, tf.float32, "steps", is_sequence=True),
            Spec(2, tf.int64, "ids", varlen_default_value=0),
            Spec(2, tf.float32),
        ]
    )
    assert features == {
        "image": tf.io.FixedLenFeature((), tf.string),
        "pair": tf.io.FixedLenFeature((2,), tf.string),
        "steps": tf.io.FixedLenSequenceFeature((2,), tf.float32),
        "ids": tf.io.VarLenFeature(tf.int64),
    }
    assert specs.keys() == features.keys()


def test_feed_dicts_are_checked(session):
    specs = {"arm": {"q": Spec(2, tf.float32)}}
    placeholders, arrays = utils.make_placeholders(specs), utils.make_constant_numpy(specs, 3)
    feed = utils.map_feed_dict(placeholders, arrays, ignore_batch=True)
    assert session.run(tf.reduce_sum(placeholders["arm"]["q"]), feed) == 12
    extra = arrays | {"extra": np.ones(1)}
    assert list(utils.map_predict_fn_dict(specs, extra, ignore_batch=True)) == ["arm/q"]
    with pytest.raises(SpecError, match="no value yet"):
        utils.map_feed_dict(placeholders, arrays, feed)
    with pytest.raises(SpecError, match="arm/q: expected"):
        utils.map_feed_dict(placeholders, {"arm": {"q": np.ones((2, 3), "float32")}})


def test_a_format_is_inferred_from_a_name_or_else_from_the_files(test_data):
    for pattern in ("later.tfrecord", "tfrecord:later", ["a.TFRecord"], test_data / "episodes"):
        assert tfdata.infer_data_format(pattern) == "tfrecord"
    with pytest.raises(DataError):
        tfdata.infer_data_format("absent.csv")


def test_pipelines_have_one_shot_iterators_in_a_graph(session, test_data):
    path = str(test_data / "camera.tfrecord")
    features = collections.namedtuple("Features", "state")(
        Spec((32, 32, 3), tf.uint8, "image", data_format="jpeg")
    )
    labels = {"position": Spec(2, tf.float32, "position")}
    records = tfdata.parallel_read(path, num_readers=2).batch(2, drop_remainder=True)
    parsed = tfdata.serialized_to_parsed(records, features, labels)
    squeezed = parsed.map(tfdata.create_compress_fn(features, labels, quality=100))
    datasets = [
        parsed,
        squeezed.map(tfdata.create_decompress_fn(features, labels)),
        tfdata.default_input_fn_tmpl(path, 2, features, labels, 4, False, parallel_shards=2),
        tfdata.get_input_fn(features, labels, path, "eval", 2, None)(),
    ]
    first, *others = session.run([d.make_one_shot_iterator().get_next() for d in datasets])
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
    dataset = tfdata.serialized_to_parsed(tfdata.parallel_read(path).batch(2), specs, None)
    found = session.run(dataset.make_one_shot_iterator().get_next())
    assert found.ids.tolist() == [[0, 3, 3], [0, 1, 3]]
    assert found.frames[:, :, 0, 0, 0].tolist() == [[300, 0, 0], [300, 300, 0]]


CHANGES = {
    "RandomCropImages": ((6, 6, 3), (4, 4)),
    "CenterCropImages": ((6, 6, 3), (4, 4)),
    "ApplyRandomFlips": (),
    "ApplyPhotometricImageDistortions": (True, 0.1, True),
    "ApplyPhotometricImageDistortionsCheap": (),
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


def test_parallel_distortions_draw_for_each_image_by_their_own_bindings(session):
    gin.parse_config("ApplyPhotometricImageDistortions.random_noise_level = 1.0")
    gin.parse_config("ApplyPhotometricImageDistortionsParallel.random_brightness = True")
    distorted = transformations.ApplyPhotometricImageDistortionsParallel(
        tf.fill((4, 2, 2, 3), 0.5), custom_distortion_fn=lambda image: image / 2
    )
    found = session.run(distorted).reshape(4, -1)
    assert np.ptp(found, axis=1).max() == 0 < np.ptp(found)
    assert np.abs(found - 0.25).max() <= 0.0625
