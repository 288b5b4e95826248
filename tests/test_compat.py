"""Each use of a private name of TensorFlow or Keras, so that a new release says what it broke."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot._internal import compat
from tests.support.sources import ROOT

pytestmark = pytest.mark.both_engines


def build(layer, shape=(1, 3)):
    layer(tf.ones(shape))
    return layer


def test_no_other_module_reaches_into_tensorflow_or_keras():
    private = re.compile(r"tf\.__internal__|tensorflow\.python|keras\.src")
    paths = [
        p for f in ("tensor2robot", "meta_learning", "research") for p in (ROOT / f).rglob("*.py")
    ]
    assert [p.name for p in paths if private.search(p.read_text(encoding="utf-8"))] == ["compat.py"]


def test_a_layers_variables_and_penalties_are_found():
    layer = build(keras.layers.Dense(2, kernel_initializer="ones", kernel_regularizer="l1"))
    kernel, bias = compat.own_variables(layer)
    assert compat.is_variable(kernel) and isinstance(compat.tf_variable(bias), tf.Variable)
    assert compat.tf_variable(kernel).ref() in compat.references(kernel)
    assert float(*compat.weight_penalties(layer)) == pytest.approx(0.06)


def test_bookkeeping_is_all_that_lists_a_part_twice():
    class Holder(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = keras.layers.Dense(1)

        def call(self, x):
            return self.inner(x)

    holder = build(Holder())
    lists = {k: v for k, v in vars(holder).items() if isinstance(v, list)}
    holding = {name for name, items in lists.items() if any(i is holder.inner for i in items)}
    assert holding and holding <= compat.BOOKKEEPING
    inputs = keras.Input((3,))
    assert compat.is_graph_network(keras.Model(inputs, holder(inputs)))
    assert not compat.is_graph_network(holder)


def test_a_mixed_precision_layer_predicts_in_float32():
    layer = build(keras.layers.Dense(1, dtype="mixed_bfloat16"))
    with compat.swapped(compat.portable_swaps([layer], True, False, False)):
        assert layer(tf.ones([1, 3])).dtype == tf.float32
    assert layer(tf.ones([1, 3])).dtype == tf.bfloat16
    kernel = compat.tf_variable(layer.kernel)
    assert "AutoCast" not in type(compat.without_autocast(kernel)).__name__
    read = compat.as_read_by(layer, kernel, tf.ones([3, 1]))
    assert read.dtype == (tf.float32 if compat.KERAS_3 else tf.bfloat16)


def test_a_recurrent_layer_can_be_kept_from_cudnn():
    layer = build(keras.layers.LSTM(1), (1, 2, 3))
    assert [value for _, _, value in compat.portable_swaps([layer], True, False, True)].count(False)


def test_dropout_draws_from_the_seed_that_it_is_given():
    layer = build(keras.layers.Dropout(0.5))

    def draw(number):
        def seed():
            return tf.constant([number, 0])

        with compat.swapped(compat.keras2_random(layer, seed)), compat.keras3_random(seed):
            return layer(tf.ones([64]), training=True).numpy().tolist()

    assert draw(1) == draw(1) != draw(2)


def test_an_optimizers_slots_leave_out_its_rate():
    optimizer, weight = keras.optimizers.SGD(0.5, momentum=0.5), tf.Variable([1.0])
    optimizer.build([weight])
    compat.apply_without_summing(optimizer, [(tf.ones([1]), weight)])
    assert weight.numpy() == 0.5 == compat.learning_rate_of(optimizer).numpy()
    assert [slot.numpy().tolist() for slot in compat.optimizer_slots(optimizer)] == [1, [-0.5]]
    assert not compat.KERAS_3 or hasattr(optimizer, "_all_reduce_sum_gradients")


def test_a_mirrored_variable_has_a_plain_copy():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        variable = tf.Variable(1.0)
    assert compat.replica_copy(variable) is variable.values[0]


def test_a_root_scope_answers_get_variable_and_counts_default_names():
    with compat.root_variable_scope(lambda getter, name, **_: name) as counts:
        for expected in ("block/w", "block_1/w"):
            with tf.compat.v1.variable_scope(None, "block"):
                assert tf.compat.v1.get_variable("w") == expected
        assert counts["block"] == 1
    first, second = (compat.create_scoped_variable("w", {"shape": [2]}) for _ in range(2))
    assert first is not second and first.shape == [2]


def test_a_trace_knows_of_xla_and_can_run_ops_at_once():
    seen = []

    def trace():
        with compat.outside_graph():
            value = (tf.constant(1) + 1).numpy()
        seen.append((compat.is_inside_xla(), value))

    for jit_compile in (False, True):
        tf.function(trace, jit_compile=jit_compile, autograph=False).get_concrete_function()
    assert seen == [(False, 2), (True, 2)] and compat.is_deterministic() is False


def test_autograph_can_be_turned_on_inside_a_trace_that_has_none():
    def absolute(x):
        return x if x > 0 else -x

    function = tf.function(lambda x: compat.with_autograph(absolute)(x), autograph=False)
    assert function(tf.constant(-2)) == 2


def test_elements_are_mapped_side_by_side():
    doubled = compat.map_side_by_side(lambda x: {"y": 2 * x}, tf.range(3))
    np.testing.assert_array_equal(doubled["y"], [0, 2, 4])


@pytest.mark.estimator
def test_the_estimators_stack_has_what_its_engine_reaches_for(caplog):
    with tf.Graph().as_default(), compat.silence_deprecations():
        tf.estimator.RunConfig()
        dropout = tf.compat.v1.layers.Dropout(noise_shape=[2, 1])
        assert tf.get_static_value(compat.dropout_noise_shape(dropout, tf.ones([2, 3])))[1] == 1
        keras.layers.Dense(1)
    compat.restore_eager_layer_classes()
    assert keras.layers.Dense.__base__ is keras.layers.Layer
    assert type(dropout) in compat.find_legacy_layers()[0] and "deprecated" not in caplog.text


def test_a_vectorized_map_under_xla_can_be_kept_inline():
    @tf.function(jit_compile=True, autograph=False)
    def double(rows):
        with compat.vectorize_inline():
            return tf.vectorized_map(lambda row: 2 * row, rows)

    graph = double.get_concrete_function(tf.ones([2, 3])).graph
    assert not [op for op in graph.get_operations() if "PartitionedCall" in op.type]


def test_a_concrete_function_shows_its_inputs_and_its_tables():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), 0)
    function = tf.function(lambda key: table.lookup(key), autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec([], tf.string, "arm/key"))
    assert list(compat.named_inputs(concrete)) == ["arm/key"]
    assert compat.call_flat(concrete, [tf.constant("a")], concrete.captured_inputs) == 7
    assert compat.resources_of(concrete) == [table]
