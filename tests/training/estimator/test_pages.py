"""The examples of docs/estimator.md."""

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.meta_learning import MAMLModel
from tensor2robot.testing import check_model
from tests.support.docs import code_blocks
from tests.training.estimator.helpers import train

pytestmark = pytest.mark.filterwarnings("ignore:`tf.layers")


def migrated_model(step):
    names = {"__name__": __name__, "t2r": t2r}
    for block in code_blocks("estimator.md", "python")[2:]:
        exec(block, names)
    return names["Reach" if step == 1 else "KerasReach"]


@pytest.mark.estimator
def test_the_model_before_meta_trains_and_the_model_after_reads_its_checkpoint(tmp_path):
    before, after = migrated_model(1)(), migrated_model(2)()
    train(MAMLModel(before), tmp_path, 2, t2r.DefaultRandomInputGenerator(batch_size=2))
    t2r.restore_model(after, tmp_path)
    states = {"state": np.random.default_rng(0).normal(size=(4, 7)).astype(np.float32)}
    found, expected = (model.predict_fn(states)["inference_output"] for model in (after, before))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.estimator
def test_the_model_before_is_exported_and_adapted():
    check_model(lambda: MAMLModel(migrated_model(1)()), "estimator")


def test_the_model_after_conforms():
    check_model(migrated_model(2))
