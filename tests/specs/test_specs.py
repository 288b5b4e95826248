import collections
import json
import pickle

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tensor2robot import specs
from tensor2robot.errors import SpecError
from tensor2robot.specs import EpisodeWindow, TensorSpecStruct
from tensor2robot.specs import ExtendedTensorSpec as Spec

pytestmark = pytest.mark.both_engines
Pair = collections.namedtuple("Pair", "state extra")

SPECS = st.builds(
    Spec,
    shape=st.none() | st.lists(st.none() | st.integers(0, 9), max_size=3),
    dtype=st.sampled_from([tf.float32, tf.bfloat16, tf.uint16, tf.string, tf.bool]),
    is_optional=st.booleans(),
    is_sequence=st.booleans(),
    is_extracted=st.booleans(),
    data_format=st.sampled_from([None, "PNG"]),
    dataset_key=st.sampled_from([None, "läb"]),
) | st.builds(
    Spec,
    shape=st.just(3),
    dtype=st.just(tf.float32),
    name=st.just("a/b"),
    varlen_default_value=st.sampled_from([0.0, 0, -1.5, b"\xff", "", 2**60]),
)


@given(st.dictionaries(st.sampled_from(["z", "a/b", "a/c", "m"]), SPECS))
def test_serialisation_loses_nothing(structure):
    struct = TensorSpecStruct(structure)
    assert repr(specs.specs_from_json(json.loads(json.dumps(specs.specs_to_json(struct))))) == repr(
        struct
    )
    assert repr(pickle.loads(pickle.dumps(struct))) == repr(struct)


def test_equality_is_by_shape_and_dtype_alone():
    spec = Spec(3, tf.float32, name="a", is_optional=True)
    assert spec == tf.TensorSpec([3]) == Spec((3,), "float32", "b") == spec
    assert spec != Spec(4, tf.float32) and spec != Spec(3, tf.int32) and spec != 3
    assert hash(spec) == hash(Spec(3, tf.float32))
    with pytest.raises(AttributeError):
        spec.is_optional = False


def test_from_spec_inherits_what_it_is_not_given():
    class Custom(tf.TensorSpec):
        pass

    spec = Spec(3, tf.float32, name="a", is_sequence=True)
    changed = Spec.from_spec(spec, dtype=tf.int64, batch_size=-1)
    assert repr(changed) == "ExtendedTensorSpec((None, 3), tf.int64, name='a', is_sequence=True)"
    assert Spec.from_spec(Custom([2]), batch_size=5).shape == (5, 2)
    assert Spec.to_spec(np.zeros(2)).is_extracted
    for bad in (
        lambda: Spec.from_spec(3),
        lambda: Spec((2, 2), tf.float32, varlen_default_value=0),
    ):
        with pytest.raises(ValueError):
            bad()


def test_flattening_keeps_flat_order_and_sorts_nests():
    spec = Spec(1, tf.float32)
    assert specs.flatten_spec_structure({"b": spec, "a": spec}).keys() == ["b", "a"]
    nested = {"b": Pair(spec, None), "a": [spec, spec]}
    assert specs.flatten_spec_structure(nested).keys() == ["a/0", "a/1", "b/state"]
    assert "b/extra" in specs.flatten_spec_structure(nested, filter_none=False)


def test_invalid_structures_are_refused():
    with pytest.raises(ValueError, match="a/b: expected a spec"):
        specs.assert_valid_spec_structure({"a": {"b": 3}})
    with pytest.raises(ValueError, match="both named 'q'"):
        specs.assert_valid_spec_structure([Spec(1, tf.float32, "q"), Spec(2, tf.float32, "q")])


def test_packing_follows_the_specs_containers_and_never_permutes():
    spec, optional = Spec(1, tf.int64), Spec(1, tf.int64, is_optional=True)
    values = {key: np.array([n]) for n, key in enumerate(["z", "p/state", "l/0", "unasked"])}
    packed = specs.validate_and_pack({"z": spec, "p": Pair(spec, optional), "l": [spec]}, values)
    assert packed == {"z": 0, "p": Pair(1, None), "l": [2]}
    assert "unasked" in specs.validate_and_flatten({"z": spec}, values)
    assert specs.validate_and_pack(TensorSpecStruct(z=spec, l=[spec]), values).keys() == ["l", "z"]


def test_one_error_lists_every_mismatch():
    expected = {"state": Spec(7, tf.float32), "action": Spec(2, tf.float32)}
    found = {"state": np.zeros((4, 6), np.float32), "actions": np.zeros((4, 2), np.float32)}
    with pytest.raises(SpecError) as caught:
        specs.assert_required(expected, found, ignore_batch=True)
    assert str(caught.value).splitlines()[1:] == [
        "  state: expected float32[7] after the batch axis, found float32[4,6]",
        "  action: missing; expected float32[2]. Did you mean 'actions'?",
    ]
    with pytest.raises(SpecError, match="actions: not in the specs"):
        specs.assert_equal({}, found)


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.uint8, tf.int8, tf.bool, tf.string])
def test_made_up_values_match_their_specs(dtype):
    struct = TensorSpecStruct(a=Spec((), dtype), b=Spec((None, 2), dtype, is_sequence=True))
    constant = specs.make_constant_numpy(struct, 1)
    for made in (specs.make_random_numpy(struct), constant):
        specs.assert_equal(struct, made, ignore_batch=True)
        assert made.b.shape == (2, 3, 3, 2)


@pytest.mark.parametrize(("batch_size", "axes"), [(None, [None]), (4, [4]), (0, []), (-1, [])])
def test_placeholders_work_in_graph_mode(batch_size, axes):
    with tf.Graph().as_default():
        made = specs.make_placeholders({"a": Spec(2, tf.float32, is_sequence=True)}, batch_size)
    assert made["a"].shape.as_list() == [*axes, None, 2]


def test_derived_specs():
    struct = TensorSpecStruct(
        a=Spec(2, tf.float32, "q", is_sequence=True, dataset_key="one"),
        b=Spec(2, tf.int64, is_optional=True),
    )
    copied = specs.copy_tensorspec(struct, "demo", batch_size=3)
    assert [(s.name, s.shape) for s in copied.values()] == [("demo/q", (3, 2)), ("demo/b", (3, 2))]
    assert specs.add_sequence_length_specs(struct).a_length.name == "q_length"
    assert specs.filter_required_flat_tensor_spec(struct).keys() == ["a"]
    assert specs.replace_dtype(struct, tf.float32, tf.bfloat16) is struct
    tensors = specs.cast_float32_to_bfloat16({"a": tf.ones(2), "c": tf.ones(2)}, struct)
    assert [t.dtype for t in tensors.values()] == [tf.bfloat16, tf.float32]


def test_a_name_does_not_make_a_spec_an_image():
    assert specs.is_encoded_image_spec(Spec((2, 2, 3), tf.uint8, data_format="JPEG"))
    assert not specs.is_encoded_image_spec(tf.TensorSpec((2, 2, 3), tf.uint8, name="image"))


def test_a_mistyped_field_is_named():
    with pytest.raises(SpecError, match=r"'q' has no field 'dtyp'\. Did you mean 'dtype'"):
        specs.convert_to_tensorspecstruct({"q": {"shape": [1], "dtyp": "int64"}})


def test_windows_repeat_the_ends_and_mask_the_repeats():
    window, episode = EpisodeWindow(history=2, chunk=2), {"x": [5, 6, 7]}
    found = {**window.window_features(episode), "y": window.window_labels(episode)["chunk_mask"]}
    assert {key: value.tolist() for key, value in found.items()} == {
        "x": [[5, 5], [5, 6], [6, 7]],
        "history_mask": [[0, 1], [1, 1], [1, 1]],
        "y": [[1, 1], [1, 1], [1, 0]],
    }
