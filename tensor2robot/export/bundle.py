"""One file that holds a model, its manifest and a task's arrays. Needs no TensorFlow."""

import dataclasses
import hashlib
import io
import json
import zipfile
from collections.abc import Callable, Mapping

import numpy as np

from tensor2robot._internal import fs
from tensor2robot.errors import ExportError
from tensor2robot.export.arrays import Arrays
from tensor2robot.export.manifest import FILENAME, Manifest

_CHECKSUM = "model.json"


@dataclasses.dataclass(frozen=True)
class Bundle:
    """A model's bytes, followed by a zip archive of its checksum, its manifest and its arrays.

    That is where LiteRT's own tools put associated files, so any LiteRT runtime reads the model.

    Args:
      model: The model, in the format's own encoding.
      manifest: What the export says about itself.
      arrays: A task's state and demonstrations.
    """

    model: bytes
    manifest: Manifest
    arrays: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def write(self, path: str, separator: Callable[[int], bytes] | None = None) -> None:
        """Writes the file.

        Args:
          separator: Given the archive's size, returns bytes to put before it, for an encoding
            whose own readers would otherwise stumble over the archive.
        """
        checksum = {"bytes": len(self.model), "sha256": hashlib.sha256(self.model).hexdigest()}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(FILENAME, self.manifest.to_json())
            archive.writestr(_CHECKSUM, json.dumps(checksum))
            write_arrays(archive, self.arrays)
        with open(path, "wb") as file:
            file.write(self.model)
            file.write(separator(buffer.tell()) if separator else b"")
            file.write(buffer.getbuffer())

    @classmethod
    def read(cls, path: str) -> "Bundle":
        """Returns what a file holds.

        Raises:
          ExportError: If it is missing, cut short or damaged, or of a newer format version.
        """
        data = fs.read_bytes(path, ExportError)
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                manifest = Manifest.from_json(archive.read(FILENAME), path)
                checksum = json.loads(archive.read(_CHECKSUM))
                model, digest = data[: checksum["bytes"]], checksum["sha256"]
                arrays = read_arrays(archive)
        except ExportError:
            raise
        except Exception as error:  # A damaged archive raises nearly any kind.
            raise ExportError(
                f"{path} has no readable {FILENAME} at its end. It is cut short or damaged, or "
                "Tensor2Robot did not write it."
            ) from error
        if hashlib.sha256(model).hexdigest() != digest:
            raise ExportError(
                f"{path} is damaged: the model does not match its checksum. Copy it again."
            )
        return cls(model, manifest, arrays)


def write_arrays(archive: zipfile.ZipFile, arrays: Mapping[str, np.ndarray]) -> None:
    """Like `np.savez`, for any keys, and beside other entries."""
    for key, array in arrays.items():
        is_large = array.nbytes > zipfile.ZIP64_LIMIT // 2
        with archive.open(f"{key}.npy", "w", force_zip64=is_large) as entry:
            np.save(entry, array, allow_pickle=False)


def read_arrays(archive: zipfile.ZipFile) -> Arrays:
    """The inverse of `write_arrays`. It opens every entry, since that checks the entry's name."""
    entries = ((name, archive.read(name)) for name in archive.namelist())
    return {
        name.removesuffix(".npy"): np.load(io.BytesIO(data), allow_pickle=False)
        for name, data in entries
        if name.endswith(".npy")
    }
