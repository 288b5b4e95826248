"""Records made by hand, so that the readers are not tested against our own writers alone."""

import io

import numpy as np
import tensorflow as tf
from PIL import Image


def feature(values):
    if len(values) and isinstance(values[0], bytes):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
    if len(values) and isinstance(values[0], int):
        return tf.train.Feature(int64_list=tf.train.Int64List(value=values))
    return tf.train.Feature(float_list=tf.train.FloatList(value=values))


def example(steps=None, **context):
    """A serialised Example, or a SequenceExample if there are `steps`."""
    message = tf.train.SequenceExample()
    for key, values in context.items():
        message.context.feature[key].CopyFrom(feature(values))
    for key, rows in (steps or {}).items():
        message.feature_lists.feature_list[key].feature.extend(map(feature, rows))
    return message.SerializeToString()


def write(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def numbered(path, numbers, compression=""):
    return write(path, [example(n=[n]) for n in numbers], compression)


def pixels(height=12, width=16, channels=3, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    picture = image if isinstance(image, Image.Image) else Image.fromarray(image)
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def column(dataset, key="n"):
    """One key of every batch, joined."""
    batches = (batch[0] if isinstance(batch, tuple) else batch for batch in dataset)
    return np.concatenate([batch[key] for batch in batches]).tolist()
