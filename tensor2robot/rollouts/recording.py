"""Writing episodes as records that a model's specs read back."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tensor2robot import specs as t2r_specs
from tensor2robot._internal import fs
from tensor2robot.data import EpisodeWriter, TFRecordReplayWriter
from tensor2robot.policies import Policy, Transition
from tensor2robot.policies.mapping import OUTCOMES, ActionLayout, is_action, step_specs
from tensor2robot.policies.transitions import StepFiller, success_of
from tensor2robot.rollouts.environments import Column, columns
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.window import EpisodeWindow

Specs = dict[str, ArraySpec]
Step = dict[str, Column]

_NEXT, _OBSERVATION = "next/", "observation"
_RESERVED = {*OUTCOMES, "action", "is_demo", "task", "next", ""}

_log = logging.getLogger(__name__)


class EpisodeRecorder:
    """Writes each episode to a folder, as `EpisodeWriter` does.

    A step has the record keys of `t2r_model`, or else of the policy's predictor, or else the
    observation's own. It also has `action`, `is_demo` and `Transition.outcome`, and with
    `record_next`, what was observed after it under `next/`.
    """

    def __init__(
        self, folder: str, env: Any, t2r_model: Any, policy: Any, record_next: bool
    ) -> None:
        self._folder, self._record_next = folder, record_next
        self._policy = policy if isinstance(policy, Policy) else None
        self._observation_space = getattr(env, "observation_space", None)
        self._action_space = getattr(env, "action_space", None)
        self._specs = _model_specs(t2r_model) if t2r_model else _predictor_specs(self._policy)
        self._writer: EpisodeWriter | None = None
        self._left_out: list[str] = []

    def write(self, transitions: list[Transition], task: str, is_demo: bool) -> None:
        describe = self._by_specs if self._specs else self._by_spaces
        steps = [
            self._outcome(step, is_demo) | described
            for step, described in zip(transitions, describe(transitions), strict=True)
        ]
        writer = self._writer = self._writer or self._open(steps[0])
        writer.start_episode(task)
        for step in steps:
            writer.add_step({k: c.value for k, c in step.items() if k not in self._left_out})
        writer.end_episode()

    def end_task(self) -> None:
        """Each episode is on disk already."""

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _open(self, step: Step) -> EpisodeWriter:
        writer = EpisodeWriter(self._folder)
        if not writer.step_spec:
            writer.close()
            return EpisodeWriter(self._folder, {k: _stored(k, c.spec) for k, c in step.items()})
        extra = [key for key in step if key in ("terminated", "truncated") or key.startswith(_NEXT)]
        self._left_out = [key for key in extra if key not in writer.step_spec]
        if self._left_out:
            _log.warning(
                "The episodes in %s lack %s, so the new ones are recorded without them too. To "
                "keep them, use another folder.",
                self._folder,
                self._left_out,
            )
        return writer

    def _outcome(self, step: Transition, is_demo: bool) -> Step:
        action = columns(self._action_space, step.action, "action")
        action = {key.replace("action/action/", "action/", 1): c for key, c in action.items()}
        return action | _plain(step.outcome | {"is_demo": is_demo})

    def _by_spaces(self, transitions: list[Transition]) -> Iterable[Step]:
        for step in transitions:
            # Some environments tell of success only as they end, and each step needs the same keys.
            success = bool(success_of(step.debug or {}))
            described = self._observed(step.obs) | _plain({"success": success})
            after = self._observed(step.next_obs) if self._record_next else {}
            yield described | {_NEXT + key: column for key, column in after.items()}

    def _observed(self, observation: Any) -> Step:
        """An observation's parts go by their own keys, unless the records use one of those."""
        found = columns(self._observation_space, observation, _OBSERVATION)
        own = {key.removeprefix(f"{_OBSERVATION}/"): column for key, column in found.items()}
        return found if _RESERVED & {key.partition("/")[0] for key in own} else own

    def _by_specs(self, transitions: list[Transition]) -> Iterable[Step]:
        features, labels = self._specs or ({}, {})
        actions = {key: spec for key, spec in features.items() if is_action(key)}
        if actions and not isinstance(first := transitions[0].action, Mapping):
            # This drops the axis that a critic's `action_batch_size` adds.
            features = features | ActionLayout(actions, int(np.size(first))).specs
        seen = [*(step.obs for step in transitions), transitions[-1].next_obs]
        if self._policy:
            seen = [self._policy.pack(obs, None, timestep) for timestep, obs in enumerate(seen)]
        fill = StepFiller(features, labels, True, self._policy.action_keys if self._policy else ())
        for timestep, step in enumerate(transitions):
            step = step._replace(obs=seen[timestep], next_obs=seen[timestep + 1])
            sides = zip((features, labels), fill(step), ("", ""), strict=True)
            after = fill.following(step) if self._record_next else {}
            yield {
                prefix + (specs[key].name or key): Column(specs[key], value)
                for specs, values, prefix in [(features, after, _NEXT), *sides]
                for key, value in values.items()
            }


class TransitionRecorder:
    """Writes the protos that a function makes of each episode, to one file for each task."""

    def __init__(self, prefix: str, to_protos: Callable[[list[Transition]], Iterable[Any]]) -> None:
        self._prefix, self._to_protos = prefix, to_protos
        self._writer, self._is_open = TFRecordReplayWriter(), False

    def write(self, transitions: list[Transition], task: str, is_demo: bool) -> None:
        protos = list(self._to_protos(transitions))
        if not self._is_open:
            # The time alone would let two files of one second replace each other.
            name = f"{time.strftime('%Y-%m-%d-%H-%M-%S')}_{uuid.uuid4().hex[:8]}"
            fs.make_dirs(os.path.dirname(self._prefix))
            self._writer.open(f"{self._prefix}_{name}")
            self._is_open = True
        self._writer.write(protos)

    def end_task(self) -> None:
        if self._is_open:
            self._is_open = False
            self._writer.close()

    def close(self) -> None:
        self.end_task()


def _stored(key: str, spec: ArraySpec) -> ArraySpec:
    return ArraySpec(spec.shape, spec.dtype, key, data_format=spec.data_format)


def _plain(values: Mapping[str, Any]) -> Step:
    return {key: columns(None, value, key)[key] for key, value in values.items()}


def _per_step(features: Specs, labels: Specs, window: EpisodeWindow | None) -> tuple[Specs, Specs]:
    window = window or EpisodeWindow()
    return step_specs(features, window.history), step_specs(labels, window.chunk)


def _model_specs(model: Any) -> tuple[Specs, Specs]:
    preprocessor = getattr(model, "sample_preprocessor", None) or model.preprocessor
    features, labels = (
        {key: ArraySpec.of(spec) for key, spec in t2r_specs.flatten_spec_structure(specs).items()}
        for specs in (
            preprocessor.get_in_feature_specification("train"),
            preprocessor.get_in_label_specification("train"),
        )
    )
    return _per_step(features, labels, model.episode_window)


def _predictor_specs(policy: Policy | None) -> tuple[Specs, Specs] | None:
    if policy is None or policy.predictor is None:
        return None
    predictor = policy.acting_predictor
    return _per_step(predictor.feature_specs, predictor.label_specs, predictor.episode_window)
