import zlib

import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.data import (
    create_compress_fn,
    create_decompress_fn,
    create_parse_tf_example_fn,
    encode_example,
)
from tensor2robot.errors import DataError, SpecError
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tensor2robot.specs import add_sequence_length_specs
from tests.data.records import encoded, example, pixels


def parse(specs, *records, **options):
    tensors = create_parse_tf_example_fn(specs, **options)(list(records))
    return {key: tensor.numpy() for key, tensor in tensors.items()}


@pytest.mark.both_engines
def test_every_dtype_and_format_survives_a_round_trip():
    depth = np.arange(65536, dtype=np.uint16)[::257][:192].reshape(12, 16, 1)
    cases = {
        "bfloat16": (Spec(2, tf.bfloat16), [1.5, -2]),
        "bool": (Spec(2, tf.bool), [True, False]),
        "int32": (Spec((2, 1), tf.int32), [[-5], [2**31 - 1]]),
        "float64": (Spec((), tf.float64), 0.25),
        "text": (Spec(2, tf.string), ["café".encode(), b"zero\0"]),
        "raw/float64": (Spec((1, 2), tf.float64, data_format="raw"), [[0.1, 1e300]]),
        "raw/bool": (Spec(2, tf.bool, data_format="raw"), [False, True]),
        "raw/zlib": (Spec((), tf.int16, data_format="zlib"), -300),
        "depth": (Spec((12, 16, 1), tf.uint16, data_format="png"), depth),
        "deep_colour": (Spec((12, 16, 3), tf.uint16, data_format="png"), depth.repeat(3, -1)),
        "stack": (Spec((2, 12, 16, 3), tf.uint8, data_format="png"), [pixels(), pixels(seed=1)]),
    }
    specs = {key: spec for key, (spec, _) in cases.items()}
    record = encode_example(specs, {key: value for key, (_, value) in cases.items()})
    parsed = parse(specs, record.SerializeToString())
    assert list(parsed) == sorted(cases)
    for key, (spec, value) in cases.items():
        assert parsed[key].dtype == spec.dtype.as_numpy_dtype
        assert parsed[key].tolist() == [np.array(value, object).tolist()]


@pytest.mark.both_engines
def test_sequences_are_padded_and_keep_their_true_lengths():
    specs = {
        "q": Spec(2, tf.float32, is_sequence=True),
        "ids": Spec(2, tf.int64, is_sequence=True, varlen_default_value=-1),
        "goal": Spec((), tf.int64),
    }
    parsed = parse(
        specs,
        example({"q": [[1.0, 2.0]], "ids": [[7, 8, 9]]}, goal=[3]),
        example({"q": [[3.0, 4.0], [5.0, 6.0]], "ids": [[1], [2, 3]]}, goal=[4]),
    )
    assert parsed["q"].tolist() == [[[1, 2], [0, 0]], [[3, 4], [5, 6]]]
    assert parsed["ids"].tolist() == [[[7, 8], [-1, -1]], [[1, -1], [2, 3]]]
    assert parsed["q_length"].tolist() == parsed["ids_length"].tolist() == [1, 2]
    assert parsed["goal"].tolist() == [3, 4]


def test_lists_of_any_length_are_padded_or_clipped():
    specs = {
        "fixed": Spec(3, tf.float32, "v", varlen_default_value=9.0),
        "views": Spec((2, 12, 16, 3), tf.uint8, data_format="png", varlen_default_value=0),
        "points": Spec((None, 2), tf.int64),
    }
    png = encoded(pixels())
    parsed = parse(
        specs,
        example(v=[1.0], views=[png], points=[1, 2]),
        example(v=[1.0, 2.0, 3.0, 4.0], views=[b"", png, png], points=[1, 2, 3, 4]),
    )
    assert parsed["fixed"].tolist() == [[1, 9, 9], [1, 2, 3]]
    assert parsed["points"].tolist() == [[[1, 2], [0, 0]], [[1, 2], [3, 4]]]
    blank = 0 * pixels()
    np.testing.assert_array_equal(parsed["views"], [[pixels(), blank], [blank, pixels()]])


def test_an_optional_key_may_be_absent_or_empty_but_not_the_wrong_size():
    specs = {"v": Spec(2, tf.float32, is_optional=True)}
    parsed = parse(specs, example(v=[1.0, 2.0]), example(other=[1]), example(v=[]))
    assert parsed["v"].tolist() == [[1, 2], [0, 0], [0, 0]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="key v: expected float32"):
        parse(specs, example(v=[1.0]))


def test_one_record_key_feeds_features_and_labels_in_different_ways():
    features = {"a": Spec(2, tf.float32, "v"), "b": Spec(2, tf.float32, "v")}
    labels = {"c": Spec(3, tf.float32, "v", varlen_default_value=0.0)}
    features, labels = create_parse_tf_example_fn(features, labels)([example(v=[1.0, 2.0])])
    assert features.a.numpy().tolist() == features.b.numpy().tolist() == [[1, 2]]
    assert labels.c.numpy().tolist() == [[1, 2, 0]]


def test_the_parser_takes_keyed_records_and_data_sets_by_key():
    specs = {key: Spec((), tf.int64, "n", dataset_key=key) for key in ("sim", "real")}
    inputs = {"sim": (["key"], [example(n=[1])]), "real": [example(n=[2])]}
    parsed = create_parse_tf_example_fn(specs)(inputs)
    assert (int(parsed.sim[0]), int(parsed.real[0])) == (1, 2)
    assert int(create_parse_tf_example_fn(specs)(["key"], [example(n=[3])]).sim[0]) == 3


def test_float_images_are_scaled_and_may_stay_encoded():
    specs, png = {"image": Spec((12, 16, 3), tf.float32, data_format="png")}, encoded(pixels())
    record = example(image=[png])
    np.testing.assert_allclose(parse(specs, record)["image"][0], pixels() / 255, atol=1e-6)
    assert parse(specs, record, decode_images=False)["image"].tolist() == [png]


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        (Spec((), tf.int32), [2**31]),
        (Spec((), tf.bool), [2]),
        (Spec((), tf.int32, data_format="raw"), [b"12345"]),
        (Spec((), tf.int32, data_format="raw"), [b""]),
        (Spec((), tf.int32, data_format="zlib"), [zlib.compress(b"123")]),
    ],
)
def test_values_that_do_not_fit_are_refused_not_wrapped(spec, values):
    with pytest.raises(tf.errors.InvalidArgumentError, match="key v: expected"):
        parse({"v": spec}, example(v=values))


@pytest.mark.parametrize(
    "spec",
    [
        Spec((4, 4, 3), tf.int32, data_format="png"),
        Spec((4, 4, 2), tf.uint8, data_format="png"),
        Spec(3, tf.float32, data_format="tiff"),
        Spec((2, None), tf.float32),
        Spec(2, tf.complex64),
    ],
)
def test_specs_that_no_record_can_hold_are_refused(spec):
    with pytest.raises(SpecError, match="'v'"):
        create_parse_tf_example_fn({"v": spec})


def test_encoding_lists_every_mismatch():
    specs = {
        "joints": Spec(3, tf.float32),
        "action": Spec(2, tf.float32),
        "count": Spec((), tf.int32),
        "image": Spec((12, 16, 3), tf.uint8, data_format="png"),
    }
    values = {"joints": [1.0, 2.0], "actions": [1, 2], "count": 1.5, "image": pixels() / 255}
    with pytest.raises(DataError) as caught:
        encode_example(specs, values)
    assert str(caught.value).splitlines()[1:] == [
        "  joints: expected float32[3], found float64[2]",
        "  action: missing; expected float32[2]. Did you mean 'actions'?",
        "  count: expected int32[], found float64[] with values that int32 cannot hold",
        "  image: expected uint8[12,16,3], found float64[12,16,3]. Pass the camera's uint8 pixels.",
    ]


def test_compressed_buffers_decompress_to_nearly_the_same_images():
    specs = {"image": Spec((8, 8, 3), tf.float32, data_format="jpeg"), "q": Spec((), tf.float32)}
    batch = {"image": tf.fill([2, 3, 8, 8, 3], 0.4), "q": tf.ones([2, 3])}
    small, _ = create_compress_fn(specs, None)(batch)
    assert (small.image.dtype, small.image.shape) == (tf.string, (2, 3))
    restored, labels = create_decompress_fn(specs, None)(small)
    np.testing.assert_allclose(restored.image, batch["image"], atol=0.01)
    assert labels is None and restored.q is batch["q"]


def test_a_declared_length_is_counted_and_a_stream_of_that_name_is_not():
    specs = add_sequence_length_specs({"state": Spec(1, tf.float32, "grip", is_sequence=True)})
    assert parse(specs, example({"grip": [[0.0]] * 3}))["state_length"].tolist() == [3]
    specs = {key: Spec((), tf.float32, is_sequence=True) for key in ("cable", "cable_length")}
    parsed = parse(specs, example({"cable": [[1.0]], "cable_length": [[2.5]]}))
    assert parsed["cable_length"].tolist() == [[2.5]]
