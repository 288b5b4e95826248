import glob

import tensorflow as tf

from tests.support import jobs


def train(model, model_dir, steps, data=None, hooks=(), **options):
    return jobs.train(model, model_dir, steps, data, hooks, engine="estimator", **options)


def summaries(folder):
    """What a folder's event files hold: `[tag][step]` is a scalar's value, or else None."""
    found = {}
    for path in glob.glob(f"{folder}/events.*"):
        for event in tf.compat.v1.train.summary_iterator(path):
            for value in event.summary.value:
                number = value.simple_value if value.HasField("simple_value") else None
                if value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                    number = tf.make_ndarray(value.tensor).item()
                found.setdefault(value.tag, {})[event.step] = number
    return found
