"""Small models that many tests share."""

import keras
import tensorflow as tf

import tensor2robot as t2r


def mlp():
    return keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dense(2)])


def normalized_mlp():
    layers = keras.layers
    return keras.Sequential(
        [
            layers.Dense(8),
            layers.BatchNormalization(momentum=0.9),
            layers.Activation("tanh"),
            layers.Dropout(0.25),
            layers.Dense(2),
        ]
    )


class Reach(t2r.AbstractT2RModel):
    """Regresses `action` from `state` (record key `joints`) with the network that it is given."""

    def __init__(self, network_fn=mlp, shape=(3,), action_size=2, dtype=tf.float32, **kwargs):
        super().__init__(**kwargs)
        self.network_fn, self.shape, self.action_size = network_fn, shape, action_size
        self.dtype = dtype

    def get_feature_specification(self, mode):
        return t2r.TensorSpecStruct(state=t2r.ExtendedTensorSpec(self.shape, self.dtype, "joints"))

    def get_label_specification(self, mode):
        spec = t2r.ExtendedTensorSpec(self.action_size, self.dtype, "action")
        return t2r.TensorSpecStruct(action=spec)

    def create_network(self):
        return self.network_fn()

    def inference_network_fn(self, features, labels, mode, config=None, params=None):
        return {"inference_output": self.network(features.state, training=mode == "train")}

    def model_train_fn(self, features, labels, inference_outputs, mode, config=None, params=None):
        return tf.reduce_mean(tf.square(inference_outputs["inference_output"] - labels.action))
