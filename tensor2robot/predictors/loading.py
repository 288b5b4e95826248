"""From a path to the predictor that suits it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot._internal.optional import configurable
from tensor2robot.errors import ConfigError, ExportError, T2RError
from tensor2robot.export import versions
from tensor2robot.export.demonstrations import unpack
from tensor2robot.export.reading import list_exports, read_export
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.ensemble_predictor import EnsembleExportedSavedModelPredictor
from tensor2robot.predictors.local import (
    CheckpointPredictor,
    ExportedSavedModelPredictor,
    VersionedPredictor,
)
from tensor2robot.serving.client import RemotePredictor


@configurable
def load_predictor(
    path: PathLike | Sequence[PathLike],
    t2r_model: Any = None,
    *,
    follow: bool = False,
    poll_secs: float = 1.0,
    swap_between_episodes: bool = False,
    timeout: float = 0,
    seed: int | None = None,
) -> AbstractPredictor:
    """Returns a predictor that is loaded and warm.

    Args:
      path: A folder of versions (the newest is loaded), one version, one file, or a server's
        `ws://` address. With `t2r_model`, also a training folder or a checkpoint. Several paths,
        in a list or joined by commas, give an ensemble.
      t2r_model: The model that a checkpoint belongs to. Exports need none.
      follow: Whether to load new versions in the background and swap them in. A broken one is
        logged and skipped. Predictors adapted from this one follow too, each adapting anew.
      poll_secs: How often to look for a new version.
      swap_between_episodes: Whether new weights wait for `start_episode`, as a new task does.
      timeout: How many seconds to wait for a first version.
      seed: Seeds the noise of a model that samples its actions. None: an unpredictable seed.

    Raises:
      ExportError: If `path` holds nothing to load, or its newest version is broken.
      ConfigError: If an argument is not usable.
    """
    options: dict[str, Any] = {
        "follow": follow,
        "poll_secs": poll_secs,
        "swap_between_episodes": swap_between_episodes,
        "timeout": timeout,
    }
    if isinstance(path, str) and "," in path and (_is_server(path) or not fs.exists(path)):
        path = [part.strip() for part in path.split(",") if part.strip()]
    if isinstance(path, Iterable) and not isinstance(path, str):
        members = [_load(member, t2r_model, options) for member in path]
        predictor: AbstractPredictor = EnsembleExportedSavedModelPredictor(members, None)
    else:
        predictor = _load(path, t2r_model, options)
    if seed is not None:
        predictor.seed(seed)
    return predictor


def _is_server(path: PathLike) -> bool:
    return isinstance(path, str) and path.lower().startswith(("ws://", "wss://"))


def _load(path: PathLike, model: Any, options: dict[str, Any]) -> AbstractPredictor:
    if _is_server(path):
        if options["swap_between_episodes"]:
            raise ConfigError(
                f"swap_between_episodes: {path} gives its clients new weights at once. To choose "
                "the moment, serve one version's folder."
            )
        return RemotePredictor(str(path), timeout=options["timeout"])
    path = fs.normalize(path)
    predictor: VersionedPredictor
    if model is None or list_exports(path):
        predictor = ExportedSavedModelPredictor(path, **options)
    else:
        predictor = CheckpointPredictor(model, path, **options)
    source = predictor._source
    # An older version stands in for a broken one only where the caller asked to keep serving.
    source.newest(fall_back=options["follow"])
    if options["follow"] or source.error is None:
        predictor.restore()
    if predictor.model_version < 0:
        predictor.close()
        raise source.error or _nothing_at(path, model)
    return predictor


def _nothing_at(path: str, model: Any) -> T2RError:
    if model is not None:
        return ExportError(f"{path}: expected an export or a checkpoint, found neither")
    children = _inside([path])
    inside = [folder for folder in children + _inside(children) if versions.list_versions(folder)]
    advice = f" There are exports in: {', '.join(inside)}." if inside else ""
    if "ckpt" in os.path.basename(path) or any("ckpt" in child for child in children):
        found = "checkpoints, which need their model. Pass t2r_model, or run t2r export"
    else:
        found = "none" if fs.exists(path) else "no such path"
    return ExportError(f"{path}: expected an export, found {found}.{advice}")


def _inside(folders: list[str]) -> list[str]:
    paths = []
    for folder in folders:
        with contextlib.suppress(OSError):  # A folder that is not ours to read.
            paths += [os.path.join(folder, name) for name in fs.list_dir(folder)]
    return paths


def describe_export(path: PathLike) -> dict[str, Any] | None:
    """The newest version's format, signatures, manifest and demonstrations. None: there is none."""
    versions = list_exports(path)
    if not versions:
        return None
    format, runtime = read_export(versions[-1])
    kept = [str(demonstration) for demonstration in unpack(runtime.arrays)]
    return {
        "path": versions[-1],
        "format": format.name,
        "versions": len(versions),
        "signatures": runtime.signature_names,
        **dataclasses.asdict(runtime.manifest),
        "description": runtime.manifest.task_description.to_json() or None,
        "binary_values": runtime.manifest.binary_values or None,
        "demonstrations": kept or None,
    }
