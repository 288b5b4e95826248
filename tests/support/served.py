"""A predictor made of a function, and a client that knows only the protocol."""

import contextlib
import copy

import numpy as np

from tensor2robot.errors import RemoteError
from tensor2robot.export.manifest import SERVING, Manifest
from tensor2robot.predictors import AbstractPredictor
from tensor2robot.predictors.checks import InputChecker, one_sample

STATE = {"state": {"shape": [2]}}
ACTION = {"action": {"shape": [2]}}


class Toy(AbstractPredictor):
    """Calls `function` on checked batches. Its answer is the state, unless another is given."""

    can_adapt, global_step, model_version, model_path = False, 0, 0, "toy"
    manifest = adaptable_manifest = None

    def __init__(self, function=None, features=STATE, labels=ACTION, **manifest):
        self.function = function or (lambda batch: {"inference_output": batch["state"]})
        self.manifest = Manifest(features, labels, **manifest)
        self.calls = []

    def predict(self, features):
        specs = self.manifest.graph_inputs(SERVING)
        specs = {key: spec for key, spec in specs.items() if key in features or "noise" not in key}
        batch, is_single = InputChecker(specs, "The features")(features)
        self.calls.append(copy.deepcopy(batch))
        outputs = self.function(batch)
        return one_sample(outputs) if is_single else outputs

    def _write(self, path, format, keep_demonstrations):
        raise AssertionError("Nothing may be saved")

    def restore(self):
        return True

    def close(self):
        pass


def array(value, dtype="<f4"):
    value = np.asarray(value, dtype)
    fields = {b"data": value.tobytes(), b"dtype": dtype, b"shape": list(value.shape)}
    return {b"__ndarray__": True, **fields}


def patiently(predictor, features):
    """Predicts with a short deadline, which a loaded machine may miss a few times."""
    for _ in range(30):
        with contextlib.suppress(RemoteError):
            return predictor.predict(features)
    return predictor.predict(features)


class PlainClient:
    """Written from the protocol, with none of the product's code."""

    def __init__(self, connection):
        self.connection = connection
        self.metadata = self.receive()

    def infer(self, observation):
        import msgpack

        return self.send(msgpack.packb(observation))

    def send(self, data):
        self.connection.send(data)
        return self.receive()

    def receive(self):
        """A map, or the text of a refusal."""
        import msgpack

        def arrays(fields):
            if b"__ndarray__" not in fields:
                return fields
            return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])

        reply = self.connection.recv(60)
        return reply if isinstance(reply, str) else msgpack.unpackb(reply, object_hook=arrays)


@contextlib.contextmanager
def plain_client(server, **options):
    from websockets.sync.client import connect

    with connect(server.url, compression=None, max_size=None, proxy=None, **options) as connection:
        yield PlainClient(connection)
