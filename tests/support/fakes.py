"""A predictor made of a Python function, with the real input checks."""

import numpy as np

from tensor2robot.predictors.checks import InputChecker
from tensor2robot.specs.array_spec import ArraySpec


def spec(*shape, dtype=np.float32, **kwargs):
    return ArraySpec(shape, np.dtype(dtype), **kwargs)


class FunctionPredictor:
    """Calls `function` on batches, and keeps each batch in `calls`."""

    can_adapt, model_path, global_step = False, "nowhere", 7

    def __init__(self, function, feature_specs, episode_window=None, label_specs=None):
        self.function, self.feature_specs = function, feature_specs
        self.episode_window, self.label_specs = episode_window, label_specs or {}
        self.calls, self.episodes = [], 0

    def predict(self, features):
        batch, is_single = InputChecker(self.feature_specs, "The features")(features)
        self.calls.append(batch)
        outputs = self.function(batch)
        outputs = outputs if isinstance(outputs, dict) else {"inference_output": outputs}
        return {key: value[0] if is_single else value for key, value in outputs.items()}

    def start_episode(self):
        self.episodes += 1

    def restore(self):
        return True


def echo(**kwargs):
    """Its action is the feature `state`, of two numbers."""
    return FunctionPredictor(
        lambda batch: batch["state"], {"state": spec(2, name="joints")}, **kwargs
    )
