"""Running an importer into a folder of records, with its streams chosen and renamed."""

import dataclasses
import hashlib
import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensor2robot
from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.data.encoding import check_quality
from tensor2robot.data.framing import is_ignored
from tensor2robot.data.importers import registry
from tensor2robot.data.importers.actions import infer_parts, with_actions
from tensor2robot.data.importers.episode import (
    Episode,
    Importer,
    as_text,
    check_episodes,
    matches,
    peek,
)
from tensor2robot.data.importers.files import Sources, as_paths
from tensor2robot.data.importers.streams import Settings, parse_size
from tensor2robot.data.importers.writer import Destination, Writer
from tensor2robot.data.sidecars import to_description
from tensor2robot.data.storage import some
from tensor2robot.errors import ConfigError, check_choice, did_you_mean
from tensor2robot.specs.description import Description


@dataclasses.dataclass(frozen=True)
class Selection:
    """The arguments of `import_episodes` that have these names."""

    keys: Sequence[str] = ()
    exclude: Sequence[str] = ()
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    task: str | None = None
    task_key: str | None = None
    split: str | None = None
    actions: Mapping[str, Any] | None = None

    def apply(self, episodes: Iterable[Episode]) -> Iterator[Episode]:
        """Yields the chosen episodes. A name that matched nothing is an error at the end."""
        keys: dict[str, None] = {}
        splits: set[str] = set()
        for episode in episodes:
            splits.update(episode.splits)
            keys |= dict.fromkeys([*episode.steps, *episode.context])
            if self.split is None or self.split in episode.splits:
                yield self._select(episode)
        if self.split is not None and self.split not in splits:
            raise ConfigError(f"split: expected one of {sorted(splits)}, found {self.split!r}")
        if self.actions:
            keys["action"] = None
        for pattern in [*self.keys, *self.exclude, *self.rename]:
            if keys and not any(matches(key, pattern) for key in keys):
                raise ConfigError(
                    f"No stream matches {pattern!r}; there are {some(keys, str)}."
                    + did_you_mean(pattern, keys)
                )

    def _select(self, episode: Episode) -> Episode:
        if self.task_key:
            episode = with_task(episode, self.task_key.strip("/"))
        if self.actions:
            episode = with_actions(episode, **self.actions)
        old = [key for key in [*episode.steps, *episode.context] if self._is_kept(key)]
        names = {key: self._new_name(key) for key in old}
        new = list(names.values())
        if twice := [name for name in new if name == "task" or new.count(name) > 1]:
            raise ConfigError(f"rename: expected a name that is not taken, found {twice[0]!r}")
        fields = {
            field: {names[k]: value for k, value in getattr(episode, field).items() if k in names}
            for field in ("steps", "context", "columns", "rates", "specs", "is_depth")
        }
        if episode.parts:
            fields["parts"] = dict(episode.describe().select(names).parts)
        task = episode.task if self.task is None else self.task
        return infer_parts(episode.replace(**fields, task=task))

    def _is_kept(self, key: str) -> bool:
        is_made = bool(self.actions) and key == "action"
        is_chosen = any(matches(key, pattern) for pattern in [*self.keys, *self.rename])
        is_excluded = any(matches(key, pattern) for pattern in self.exclude)
        return (is_made or is_chosen or not self.keys) and not is_excluded

    def _new_name(self, key: str) -> str:
        for old in sorted(self.rename, key=len, reverse=True):
            if f"{key.strip('/')}/".startswith(f"{old.strip('/')}/"):
                return (self.rename[old] + key.strip("/")[len(old.strip("/")) :]).strip("/")
        return key


def with_task(episode: Episode, key: str) -> Episode:
    """Returns the episode with the first value under a key as its task."""
    if key in episode.context:
        return episode.replace(task=as_text(episode.context[key]))
    if key not in episode.steps:
        raise ConfigError(
            f"task_key: episode {episode.name} has no {key!r}.{did_you_mean(key, episode.steps)}"
        )
    head, stream = peek(episode.steps[key])
    return episode.replace(task="".join(map(as_text, head)), steps={**episode.steps, key: stream})


def import_episodes(
    importer: str | Importer,
    source: PathLike | Sequence[PathLike],
    out_dir: PathLike,
    *,
    options: Mapping[str, Any] | None = None,
    keys: Sequence[str] = (),
    exclude: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    task: str | None = None,
    task_key: str | None = None,
    split: str | None = None,
    actions: Mapping[str, Any] | None = None,
    size: int | Sequence[int] | None = None,
    image_format: str = "jpeg",
    jpeg_quality: int = 95,
    exact_floats: bool = False,
    pad: bool = False,
    turn: int = 0,
    description: Description | Mapping[str, Any] | None = None,
) -> int:
    """Stores the episodes that an importer yields, and returns how many.

    It logs what it stored, changed and left out. The records appear when all are written. After an
    interruption, the same call goes on where it stopped.

    >>> import tempfile
    >>> from tensor2robot.data.importers.episode import Episode
    >>> def read_episodes(path):
    ...     yield Episode({"joints": [[0.0], [0.1]], "action": [[0.1], [0.2]]}, "reach", fps=30)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     import_episodes(read_episodes, "logs", folder)
    1

    Args:
      importer: "hdf5", "zarr", "rosbag", "lerobot", "images", an installed importer's name,
        "module:function", or a function that takes a `Path` and yields `Episode`s.
      source: The importer's first argument.
      out_dir: A new or empty folder.
      options: The importer's other arguments, such as `{"fps": 10}`.
      keys: Keeps only these streams, and those that are renamed. Each is a key, a group or a glob.
      exclude: Leaves out these streams.
      rename: New names for keys or groups, by their old ones.
      task: The task of every episode.
      task_key: The stream whose first value is its episode's task.
      split: Keeps only the episodes of this split.
      actions: The arguments of `with_actions`, to make actions from poses.
      size: One side, or (height, width), to resize 8-bit pictures to.
      image_format: "jpeg", or "png" to lose nothing, for colour frames that are not encoded yet.
      jpeg_quality: From 1 to 100.
      exact_floats: Stores floats as they come: none is narrowed to float32 or made a pixel.
      pad: Resizing keeps proportions and adds black bars, as openpi's `resize_with_pad` does.
      turn: Turns every picture anticlockwise by 90, 180 or 270 degrees, before resizing.
      description: What the streams mean, by their new names, over what the source says.

    Raises:
      ConfigError: If an argument is not usable, or names a stream or split that is not there.
      DataError: If `out_dir` holds files, no episode can be read, or the episodes disagree.
    """
    function, options = registry.load(importer), dict(options or {})
    sources = local_paths(source)
    if isinstance(sources, Path):  # Here, so that the files of a cached data set are fingerprinted.
        sources = registry.locate(function, sources)
    try:
        inspect.signature(function).bind(sources, **options)
    except TypeError as error:
        raise ConfigError(f"options of the importer {importer!r}: {error}") from error
    keys, exclude = ([names] if isinstance(names, str) else names for names in (keys, exclude))
    selection = Selection(keys, exclude, rename or {}, task, task_key, split, actions)
    check_choice("image_format", image_format, ("jpeg", "png"))
    check_choice("turn", turn, (0, 90, 180, 270))
    if pad and size is None:
        raise ConfigError("pad: expected a size to pad the pictures to, found none. Give --size.")
    quality, given = check_quality(jpeg_quality), to_description(description)
    settings = Settings(parse_size(size), image_format, quality, exact_floats, pad, turn)
    choices = (sorted(options.items()), selection, settings, given)
    destination = Destination(out_dir, _fingerprint(function, sources, out_dir, choices))
    name = ", ".join(map(str, as_paths(sources)))
    writer = Writer(destination, settings, given, name, can_resample=importer == "rosbag")
    return writer.write(selection.apply(check_episodes(function(sources, **options))))


def local_paths(source: PathLike | Sequence[PathLike]) -> Sources:
    """What an importer is given for what the user named."""
    if isinstance(source, str | os.PathLike):
        return Path(fs.normalize(source))
    return [Path(fs.normalize(path)) for path in source]


def _fingerprint(function: Importer, sources: Sources, out_dir: PathLike, choices: object) -> str:
    """Changes when the importer's code, a choice or a file of the source does."""
    name = getattr(function, "__qualname__", repr(function))
    digest = hashlib.blake2b(
        ascii((tensor2robot.__version__, name, choices)).encode(), digest_size=8
    )
    code = getattr(sys.modules.get(function.__module__), "__file__", None)
    out, paths = os.path.realpath(fs.normalize(out_dir)), [code] if code else []
    for source in as_paths(sources):
        paths.append(os.path.realpath(source))
        for folder, children, names in os.walk(paths[-1]):
            kept = [c for c in children if not is_ignored(c) and os.path.join(folder, c) != out]
            children[:] = sorted(kept)
            paths += [os.path.join(folder, name) for name in sorted(names) if not is_ignored(name)]
    for path in paths:
        status = os.stat(path) if os.path.isfile(path) else None
        digest.update(ascii((path, status and (status.st_size, status.st_mtime_ns))).encode())
    return digest.hexdigest()


def import_lerobot(
    source: PathLike,
    out_dir: PathLike,
    size: int | Sequence[int] | None = None,
    jpeg_quality: int = 95,
) -> int:
    """Short for `import_episodes("lerobot", ...)`, on a folder that holds `meta/` and `data/`."""
    return import_episodes("lerobot", source, out_dir, size=size, jpeg_quality=jpeg_quality)


def import_images(
    source: PathLike | Sequence[PathLike],
    out_dir: PathLike,
    size: int | Sequence[int] | None = None,
    mode: str | None = None,
    skip_bad_images: bool = False,
) -> int:
    """Writes one Example for each image, and returns how many.

    Each has `image`, `class` (its folder's path inside the source) and `label` (the index of that
    path among the sorted classes).

    Args:
      source: A folder, a zip or a tar archive, or a list of them.
      out_dir: A new or empty folder.
      size: One side, or (height, width), to resize to with Lanczos and store as 8-bit PNG. None
        keeps the bytes of each JPEG and PNG, which must then be of one size.
      mode: "L" for grey or "RGB". None: grey if every image is.
      skip_bad_images: Leaves out images that do not decode, and logs how many.
    """
    options = {"size": size, "mode": mode, "skip_bad_images": skip_bad_images}
    return import_episodes("images", source, out_dir, options=options)
