import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.meta_learning import task_map


@pytest.mark.onednn
@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_tasks_side_by_side_convolve_as_one_alone_does(layout, monkeypatch):
    monkeypatch.setattr(task_map, "_usable_cores", lambda: 2)
    random = np.random.default_rng(0)
    pictures = tf.constant(random.normal(size=(5, 2, 4, 4, 4)), tf.float32)
    kernel = tf.Variable(random.normal(size=(3, 3, 4, 2)), dtype=tf.float32)

    def gradient(task):
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(tf.nn.conv2d(task["x"], kernel, 1, "SAME", layout))
        return {"kernel": tape.gradient(loss, kernel)}

    try:
        expected = np.mean([tf.function(gradient)({"x": x})["kernel"] for x in pictures], 0)
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
        assert layout == "NCHW"
        pytest.skip("on a CPU, channels first needs oneDNN")
    mean = tf.function(lambda: task_map.mean_over_tasks(gradient, {"x": pictures}, False, None))
    np.testing.assert_allclose(mean()["kernel"], expected, rtol=1e-4, atol=1e-3)
