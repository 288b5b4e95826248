import numpy as np
import tensorflow as tf

from tensor2robot.meta_learning import samples


def test_a_chunk_keeps_the_shape_of_its_samples():
    def mean(batch):
        assert batch["x"].shape.as_list() == [None, 2]
        return {"mean": tf.reduce_mean(batch["x"], 0)}

    @tf.function(input_signature=[tf.TensorSpec([None, 2])], autograph=False)
    def averaged(x):
        return samples.mean_over_chunks(mean, {"x": x}, 3)["mean"]

    np.testing.assert_allclose(averaged(np.arange(14, dtype="f4").reshape(7, 2)), [6, 7], 1e-6)
