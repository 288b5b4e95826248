import collections
import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tensor2robot import TensorSpecStruct

pytestmark = pytest.mark.both_engines


def test_dots_paths_and_nested_keys_agree():
    struct = TensorSpecStruct(arm={"joints": 1, "hand": {"grip": 2}}, armour=3)
    assert struct.arm.hand.grip == struct["arm/hand/grip"] == struct["arm"]["hand/grip"] == 2
    assert struct.keys() == ["arm/joints", "arm/hand/grip", "armour"]
    assert "joints" in struct.arm and "arm" not in struct and struct.get("arm") is None
    assert struct.to_dict() == {**struct} and type(struct.to_dict()) is dict


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 2), st.sampled_from("xyz")), max_size=12))
def test_views_stay_in_step_with_their_root(edits):
    root = TensorSpecStruct({"a/b/keep": 0})
    handles = [(root, "a/b/"), (root.a, "b/"), (root.a.b, "")]
    expected = {"keep": 0}
    for number, (is_set, handle, key) in enumerate(edits):
        struct, prefix = handles[handle]
        if is_set:
            struct[prefix + key] = expected[key] = number
        else:
            assert struct.pop(prefix + key, None) == expected.pop(key, None)
        for struct, prefix in handles:
            assert struct.items() == [(prefix + k, v) for k, v in expected.items()]
            assert tf.nest.flatten(struct) == [expected[k] for k in sorted(expected)]


def test_named_tuples_merge_and_lists_are_leaves():
    struct = TensorSpecStruct()
    struct.pair = collections.namedtuple("Pair", "left right")(1, None)
    struct.many = [1, 2]
    assert struct == {"pair/left": 1, "pair/right": None, "many": [1, 2]}
    with pytest.raises(ValueError, match="empty"):
        struct.nothing = {}
    del struct.pair
    assert struct.keys() == ["many"]


@pytest.mark.parametrize("kind", [KeyError, AttributeError])
def test_a_missing_key_is_both_kinds_of_error(kind):
    struct = TensorSpecStruct(state=1)
    with pytest.raises(kind, match="Did you mean 'state'"):
        struct["stat"]
    with pytest.raises(kind):
        struct.stat  # noqa: B018


def test_order_counts_between_structs_only():
    assert TensorSpecStruct(a=1, b=2) != TensorSpecStruct(b=2, a=1)
    assert TensorSpecStruct(a=1, b=2) == {"b": 2, "a": 1}


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_of_a_view_is_independent(clone):
    root = TensorSpecStruct(a={"x": 1})
    cloned = clone(root.a)
    cloned.y = 2
    assert cloned == TensorSpecStruct(x=1, y=2) and root.keys() == ["a/x"]


def test_it_passes_through_tf_function_tf_data_and_keras():
    def double(struct):
        return TensorSpecStruct(x=struct.a.x * 2)

    struct = TensorSpecStruct(a={"x": np.ones((4, 2), np.float32)})
    assert tf.function(double)(struct).x[0, 0] == 2
    (batch,) = tf.data.Dataset.from_tensor_slices(struct).map(double).batch(4)
    assert batch.x.shape == (4, 2)
    inputs = {"x": keras.Input((2,), name="x")}
    assert keras.Model(inputs, keras.layers.Dense(3)(inputs["x"]))(struct.a).shape == (4, 3)
