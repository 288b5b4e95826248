"""Several predictors as one."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot._internal.optional import configurable
from tensor2robot.errors import ConfigError, ExportError
from tensor2robot.export.demonstrations import Demonstration
from tensor2robot.export.manifest import Manifest, check_interface
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.local import ExportedSavedModelPredictor
from tensor2robot.predictors.snapshot import find_predictions
from tensor2robot.specs.motion import mix


@configurable
class EnsembleExportedSavedModelPredictor(AbstractPredictor):
    """Returns the mean of its members' float outputs, and the commonest value of the others.

    Args:
      export_dirs: Exports with the same specs, in a list or joined by commas, or their predictors.
      ensemble_size: How many of them `resample_ensemble` picks to answer. None: all.
      timeout: How long `restore` waits for each export's first version.
      seed: Seeds the picks.

    Raises:
      ConfigError: If `ensemble_size` is more than there are exports, or below 1.
      ExportError: If the members take different inputs.
    """

    def __init__(
        self,
        export_dirs: str | Sequence[PathLike | AbstractPredictor],
        ensemble_size: int | None = None,
        timeout: float = 600,
        seed: int | None = None,
    ) -> None:
        if isinstance(export_dirs, str):
            export_dirs = [path.strip() for path in export_dirs.split(",") if path.strip()]
        self._pool: list[AbstractPredictor] = [
            ExportedSavedModelPredictor(os.fspath(item), timeout)
            if not isinstance(item, AbstractPredictor)
            else item
            for item in export_dirs
        ]
        self._size = len(self._pool) if ensemble_size is None else ensemble_size
        if not 1 <= self._size <= len(self._pool):
            raise ConfigError(
                f"An ensemble of {self._size} from {len(self._pool)} exports is impossible"
            )
        self._generator = np.random.default_rng(seed)
        self.resample_ensemble()
        if all(member.model_version >= 0 for member in self._pool):
            self._check_specs()

    def resample_ensemble(self) -> None:
        """Picks the members that answer from now on."""
        picks = self._generator.choice(len(self._pool), self._size, replace=False)
        self._members = [self._pool[index] for index in sorted(picks)]

    def predict(self, features: Mapping[str, Any]) -> dict[str, np.ndarray]:
        first, *rest = outputs = [member.predict(features) for member in self._members]
        shapes = [{key: value.shape for key, value in output.items()} for output in outputs]
        if any(other != shapes[0] for other in shapes):
            raise ExportError(f"An ensemble's members must have the same outputs, found {shapes}")
        combined = {key: _combine(np.stack([first[key], *(o[key] for o in rest)])) for key in first}
        labels = self.manifest.vectors[1]
        for label, spec in labels.items():
            parts = self.description.parts.get(str(spec.name), ())
            for key in find_predictions(first, label, len(labels)):
                if parts and first[key].shape[-1:] == spec.shape:
                    mixed = mix([output[key] for output in outputs], np.ones(len(outputs)), parts)
                    combined[key] = mixed.astype(first[key].dtype)
        return combined

    def adapt_to_demonstrations(
        self, demonstrations: Sequence[Demonstration]
    ) -> "EnsembleExportedSavedModelPredictor":
        demonstrations = tuple(demonstrations)
        adapted = [member.adapt_to_demonstrations(demonstrations) for member in self._members]
        return EnsembleExportedSavedModelPredictor(adapted, None)

    def _write(self, path: PathLike, format: str | None, keep_demonstrations: bool) -> str:
        raise ExportError(
            "An ensemble is not one export. Save each of its `members`, and give load_predictor "
            "the list of their paths."
        )

    def seed(self, seed: int | None) -> None:
        for number, member in enumerate(self._pool):
            member.seed(seed + number if isinstance(seed, int) else seed)

    def restore(self) -> bool:
        restored = [member.restore() for member in self._pool]
        if all(member.model_version >= 0 for member in self._pool):
            self._check_specs()
        return all(restored)

    def start_episode(self) -> None:
        for member in self._pool:
            member.start_episode()

    def close(self) -> None:
        for member in self._pool:
            member.close()

    @property
    def members(self) -> list[AbstractPredictor]:
        """The predictors that answer."""
        return list(self._members)

    @property
    def demonstrations(self) -> tuple[Demonstration, ...]:
        """The first member's."""
        return self._members[0].demonstrations

    @property
    def can_adapt(self) -> bool:
        return all(member.can_adapt for member in self._members)

    @property
    def global_step(self) -> int:
        return min(member.global_step for member in self._members)

    @property
    def model_version(self) -> int:
        return min(member.model_version for member in self._members)

    @property
    def model_path(self) -> str:
        return ",".join(member.model_path for member in self._members)

    @property
    def manifest(self) -> Manifest:
        return self._members[0].manifest

    @property
    def adaptable_manifest(self) -> Manifest:
        return self._members[0].adaptable_manifest

    def _check_specs(self) -> None:
        first, *rest = self._pool
        for member in rest:
            check_interface(first.manifest, member.manifest, member.model_path)


def _combine(stacked: np.ndarray) -> np.ndarray:
    if stacked.dtype.kind == "f":
        return np.asarray(stacked.mean(axis=0, dtype=np.float64), stacked.dtype)
    votes = (stacked[:, None] == stacked).sum(axis=1)
    return np.take_along_axis(stacked, votes.argmax(axis=0)[None], axis=0)[0, ...]
