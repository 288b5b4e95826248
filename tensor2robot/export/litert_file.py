"""A `.tflite` file with its manifest. Needs no TensorFlow.

The manifest is in a zip archive after the model, where LiteRT's own tools put associated files, so
any LiteRT runtime still reads the model.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import uuid
import zipfile
from collections.abc import Mapping

import numpy as np

from tensor2robot._files import PathLike
from tensor2robot.errors import ExportError
from tensor2robot.export import versions
from tensor2robot.export.manifest import ACT, FILENAME, SERVING, Manifest

_CHECKSUM = "model.json"


@dataclasses.dataclass(frozen=True)
class LiteRTFile:
    """A file's contents.

    Attributes:
      model: The flatbuffer.
      arrays: With `adapt` and `act`, the state and report of no demonstrations; with a manifest
        that has `adapted_on`, one task's. Empty when the model has `serving_default`.
    """

    model: bytes
    manifest: Manifest
    arrays: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def signature(self) -> str:
        """The signature that predicts."""
        return ACT if self.arrays or self.manifest.adapts else SERVING


def names_a_file(path: PathLike) -> bool:
    return os.fspath(path).endswith(".tflite")


def find(path: str) -> str | None:
    """The LiteRT file that `path` is, or holds as a version's folder."""
    if os.path.isdir(path):
        path = os.path.join(path, versions.LITERT_FILENAME)
    if not os.path.isfile(path):
        return None
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(8)[4:] == b"TFL3":
            return path
    return path if names_a_file(path) else None


def write(path: str, contents: LiteRTFile) -> str:
    """Replaces the file `path` at once, or adds a version to the folder `path`."""
    path = os.path.expanduser(path)
    if "://" in path:
        raise ExportError(f"{path}: LiteRT files are written to local paths only")
    if not names_a_file(path):
        name = versions.LITERT_FILENAME
        return versions.write_version(path, lambda to: _write(os.path.join(to, name), contents))
    partial = f"{path}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        _write(partial, contents)
        os.replace(partial, path)
    except OSError as error:
        raise ExportError(f"Cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)
    return path


def _write(path: str, contents: LiteRTFile) -> None:
    checksum = {"bytes": len(contents.model), "sha256": hashlib.sha256(contents.model).hexdigest()}
    with open(path, "w+b") as file:
        file.write(contents.model)
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(FILENAME, contents.manifest.to_json())
            archive.writestr(_CHECKSUM, json.dumps(checksum))
            for key, array in contents.arrays.items():
                with archive.open(f"{key}.npy", "w") as entry:
                    np.save(entry, array, allow_pickle=False)
        file.flush()
        os.fsync(file.fileno())


def read(path: str) -> LiteRTFile:
    """Reads a file and checks it: LiteRT would run damaged weights, or crash on a damaged graph."""
    try:
        with open(path, "rb") as file:
            data = file.read()
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            manifest = Manifest.from_json(archive.read(FILENAME), path)
            checksum = json.loads(archive.read(_CHECKSUM))
            arrays = {
                name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)))
                for name in archive.namelist()
                if name.endswith(".npy")
            }
    except OSError as error:
        raise ExportError(f"Cannot read {path}: {error.strerror}") from error
    except ExportError:
        raise
    except Exception as error:  # A damaged archive raises nearly any kind.
        raise ExportError(
            f"{path} has no readable {FILENAME} at its end. It is cut short or damaged, or "
            "Tensor2Robot did not write it."
        ) from error
    model = data[: checksum["bytes"]]
    if hashlib.sha256(model).hexdigest() != checksum["sha256"]:
        raise ExportError(
            f"{path} is damaged: the model does not match its checksum. Copy it again."
        )
    return LiteRTFile(model, manifest, arrays)
