"""Writing episodes as records that a model's specs read back. This needs TensorFlow."""

import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.data import EpisodeWriter, TFRecordReplayWriter
from tensor2robot.errors import SpecError
from tensor2robot.export.array_spec import ArraySpec, array_specs
from tensor2robot.policies import Transition
from tensor2robot.policies.actions import ActionLayout, is_action
from tensor2robot.policies.observations import leaves, step_specs
from tensor2robot.policies.transitions import StepFiller, success_of
from tensor2robot.specs import EpisodeWindow, ExtendedTensorSpec, specs_to_json

Specs = dict[str, ArraySpec]


class EpisodeRecorder:
    """Writes each episode to a folder, as `EpisodeWriter` does.

    A step has the record keys of `t2r_model`, or else of the policy's predictor, or else the
    observation's own. It also has `action`, `reward`, `done` and `is_demo`.
    """

    def __init__(self, folder: str, t2r_model: Any, policy: Any) -> None:
        self._folder, self._policy = folder, policy
        self._specs = _model_specs(t2r_model) if t2r_model else _predictor_specs(policy)
        self._writer: EpisodeWriter | None = None

    def write(self, transitions: list[Transition], task: str, is_demo: bool) -> None:
        steps = [
            _outcome(step, is_demo) | self._described(step, timestep)
            for timestep, step in enumerate(transitions)
        ]
        if self._writer is None:
            self._writer = EpisodeWriter(self._folder, self._step_spec(transitions[0], steps[0]))
        self._writer.start_episode(task)
        for step in steps:
            self._writer.add_step(step)
        self._writer.end_episode()

    def end_task(self) -> None:
        """Each episode is on disk already."""

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _described(self, step: Transition, timestep: int) -> dict[str, Any]:
        if self._specs is None:
            return _own_keys(step)
        if hasattr(self._policy, "_pack"):
            step = step._replace(obs=self._policy._pack(step.obs, None, timestep))
        sides = self._sides(step)
        return {
            specs[key].name or key: value
            for specs, values in zip(sides, StepFiller(*sides, True)(step), strict=True)
            for key, value in values.items()
        }

    def _sides(self, step: Transition) -> tuple[Specs, Specs]:
        """The specs, without the axis that a critic's `action_batch_size` adds."""
        features, labels = self._specs or ({}, {})
        actions = {key: spec for key, spec in features.items() if is_action(key)}
        if actions and not isinstance(step.action, Mapping):
            features = features | ActionLayout(actions, int(np.size(step.action))).specs
        return features, labels

    def _step_spec(self, first: Transition, values: Mapping[str, Any]) -> Any:
        if self._specs is None:
            return None
        declared = {s.name or key: s for side in self._sides(first) for key, s in side.items()}
        specs = {}
        for key, value in values.items():
            array = np.asarray(value)
            spec = declared.get(key) or ArraySpec(array.shape, _stored_dtype(array.dtype))
            dtype = tf.string if spec.dtype == object else spec.dtype
            specs[key] = ExtendedTensorSpec(spec.shape, dtype, key, data_format=spec.data_format)
        return specs


class TransitionRecorder:
    """Writes the protos that a function makes of each episode, to one file for each task."""

    def __init__(
        self, prefix: str, to_protos: Callable[[list[Transition]], Iterable[Any]], writer: Any
    ) -> None:
        self._prefix, self._to_protos = prefix, to_protos
        self._writer, self._is_open = writer or TFRecordReplayWriter(), False

    def write(self, transitions: list[Transition], task: str, is_demo: bool) -> None:
        protos = list(self._to_protos(transitions))
        if not self._is_open:
            # The time alone would let two files of one second replace each other.
            name = f"{time.strftime('%Y-%m-%d-%H-%M-%S')}_{uuid.uuid4().hex[:8]}"
            tf.io.gfile.makedirs(os.path.dirname(self._prefix))
            self._writer.open(f"{self._prefix}_{name}")
            self._is_open = True
        self._writer.write(protos)

    def end_task(self) -> None:
        if self._is_open:
            self._is_open = False
            self._writer.close()

    def close(self) -> None:
        self.end_task()


def _outcome(step: Transition, is_demo: bool) -> dict[str, Any]:
    parts = leaves(step.action)
    action = {f"action/{k}": v for k, v in parts.items()} if parts else {"action": step.action}
    return action | {"reward": step.reward, "done": step.done, "is_demo": is_demo}


def _own_keys(step: Transition) -> dict[str, Any]:
    values = leaves(step.obs) or {"observation": step.obs}
    if taken := sorted(set(values) & {"action", "reward", "done", "is_demo", "success", "task"}):
        raise SpecError(
            f"The observation's keys {taken} are ones that the records use. Rename them with "
            "gymnasium's TransformObservation, or pass t2r_model."
        )
    # Some environments tell of success only as they end, and every step needs the same keys.
    return values | {"success": bool(success_of(step.debug or {}))}


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.kind == "f" else dtype


def _per_step(features: Specs, labels: Specs, window: EpisodeWindow | None) -> tuple[Specs, Specs]:
    window = window or EpisodeWindow()
    return step_specs(features, window.history), step_specs(labels, window.chunk)


def _model_specs(model: Any) -> tuple[Specs, Specs]:
    preprocessor = getattr(model, "sample_preprocessor", None) or model.preprocessor
    return _per_step(
        array_specs(specs_to_json(preprocessor.get_in_feature_specification("train"))),
        array_specs(specs_to_json(preprocessor.get_in_label_specification("train"))),
        model.episode_window,
    )


def _predictor_specs(policy: Any) -> tuple[Specs, Specs] | None:
    if getattr(policy, "predictor", None) is None:
        return None
    predictor = policy._acting_predictor()
    return _per_step(predictor.feature_specs, predictor.label_specs, predictor.episode_window)
