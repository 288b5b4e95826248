import keras
import pytest

from tensor2robot.meta_learning import (
    ANILInnerLoop,
    LearnedLossInnerLoop,
    MAMLInnerLoopGradientDescent,
    MAMLPlusPlusInnerLoop,
)
from tests.support.meta import assert_all_close, gradients, maml, random_batch

LOOPS = {
    "some layers": lambda: MAMLInnerLoopGradientDescent(0.1, var_scope="dense_1"),
    "a loss after each step": lambda: MAMLPlusPlusInnerLoop(learning_rate=0.1),
    "a learned loss": lambda: LearnedLossInnerLoop(learning_rate=0.1),
    "the head": lambda: ANILInnerLoop(learning_rate=0.1),
}


@pytest.mark.parametrize(
    ("loop", "vectorize"), [*((n, False) for n in LOOPS), ("some layers", True)]
)
def test_recomputing_gives_the_same_gradients_from_more_passes(loop, vectorize):
    class Counted(keras.layers.Activation):
        def call(self, x):
            calls.append(1)
            return super().call(x)

    def network():
        layers = keras.layers
        middle = [layers.BatchNormalization(), Counted("tanh"), layers.Dropout(0.3)]
        return keras.Sequential([layers.Dense(6), *middle, layers.Dense(2)])

    found, counts, calls = [], [], []
    for recompute in (False, True):
        options = {"recompute_inner_steps": recompute, "use_parallel_for": vectorize}
        model = maml(network, loop=LOOPS[loop](), num_inner_loop_steps=2, **options)
        model.build()
        calls.clear()
        found.append(gradients(model, *random_batch(model), traced=True).gradients)
        counts.append(len(calls))
    assert_all_close(*found)
    assert (counts[1] > counts[0]) == (loop != "the head")
