"""The checks that every importer should pass."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot.data import load_episodes, pictures
from tensor2robot.data.arrays import load_samples
from tensor2robot.data.importers import Episode, import_episodes, registry
from tensor2robot.data.importers.episode import Importer, Notes, check_episodes, value_of
from tensor2robot.data.importers.importing import local_paths
from tensor2robot.data.sidecars import read_sidecar
from tensor2robot.errors import T2RError
from tensor2robot.specs.array_spec import to_array

_Contents = list[tuple[str, dict[str, np.ndarray]]]


def check_importer(
    importer: str | Importer, source: PathLike, options: Mapping[str, Any] | None = None
) -> None:
    """Checks an importer on a small, whole data set, which it reads several times and copies.

    The importer must yield the same episodes each time, and they must come back from the records
    value for value. It must leave its source as it was, pass over the hidden files that macOS
    leaves in folders, and raise or yield nothing for a path that is not there.

    Args:
      importer: A name or a function, as `import_episodes` takes it.
      source: A file or folder with at least one episode.
      options: The importer's other arguments.

    Raises:
      AssertionError: If it breaks one of these rules.
      T2RError: If the data set cannot be imported at all.
    """
    function, options = registry.load(importer), dict(options or {})
    original = Path(str(local_paths(source))).absolute()
    with tempfile.TemporaryDirectory() as folder, Notes():
        copy = Path(folder, "source", original.parent.name, original.name)
        copy.parent.mkdir(parents=True)
        (shutil.copytree if original.is_dir() else shutil.copy)(original, copy)
        before = _files_under(copy.parent)

        def read() -> _Contents:
            return [_contents(episode) for episode in check_episodes(function(copy, **options))]

        expected = read()
        _require(bool(expected), "yields no episodes")
        _compare(expected, read(), "yields other episodes the second time")
        out = Path(folder, "out")
        import_episodes(function, copy, out, options=options, image_format="png", exact_floats=True)
        _compare(expected, list(_stored(out)), "yields what the records do not give back")
        _require(_files_under(copy.parent) == before, "changes its source")

        _add_hidden_files(copy)
        try:
            with_hidden = read()
        except Exception as error:
            raise AssertionError(
                f"The importer fails on files such as .DS_Store and ._x: {error}"
            ) from error
        _compare(expected, with_hidden, "takes files such as .DS_Store and ._x for data")
        try:
            found = list(function(Path(folder, "absent"), **options))
        except (T2RError, OSError):
            found = []
        _require(not found, "yields episodes for a path that does not exist")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(f"The importer {fault}")


def _files_under(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _add_hidden_files(source: Path) -> None:
    for path in list(_files_under(source.parent)):
        for name in (f"._{path.name}", ".DS_Store"):
            path.with_name(name).write_bytes(b"\0\5\26\7")


def _contents(episode: Episode) -> tuple[str, dict[str, np.ndarray]]:
    steps = {
        key: [_pixels(value_of(step)) for step in stream] for key, stream in episode.steps.items()
    }
    length = max(map(len, steps.values()), default=1)
    steps |= {key: [_pixels(value_of(value))] * length for key, value in episode.context.items()}
    return episode.task, {key: to_array(values) for key, values in steps.items()}


def _pixels(value: Any) -> Any:
    """Pictures in the form in which they are read back."""
    if isinstance(value, bytes) and pictures.peek_image(value):
        return pictures.decode_frame(value)
    is_pixels = getattr(value, "dtype", None) in (np.uint8, np.uint16)
    if is_pixels and pictures.has_picture_shape(value.shape):
        value = pictures.to_channels_last(value)
    return value.copy() if isinstance(value, np.ndarray) else value


def _stored(folder: Path) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    _, specs = read_sidecar(str(folder)) or ("", {})
    if any(spec.is_sequence for spec in specs.values()):
        return ((episode.task, episode.steps) for episode in load_episodes(folder))
    samples = load_samples(folder, specs)
    return (("", {key: value[None] for key, value in sample.steps.items()}) for sample in samples)


def _compare(expected: _Contents, found: _Contents, fault: str) -> None:
    _require(len(found) == len(expected), f"{fault}: {len(found)} episodes, not {len(expected)}")
    for number, ((task, steps), (other_task, others)) in enumerate(
        zip(expected, found, strict=True)
    ):
        where = f"{fault}: episode {number}"
        _require(task == other_task, f"{where} has the task {other_task!r}, not {task!r}")
        for key, values in steps.items():
            _require(key in others, f"{where} lacks {key!r}")
            is_same = values.size == others[key].size and np.array_equal(
                values.ravel(), others[key].ravel(), equal_nan=values.dtype.kind == "f"
            )
            _require(is_same, f"{where} differs in {key!r}")
