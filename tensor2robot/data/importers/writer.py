"""The one writer, which stores what any importer yields."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.data import encoding, sidecars
from tensor2robot.data.duplicates import Duplicates
from tensor2robot.data.framing import is_ignored
from tensor2robot.data.importers.episode import Episode, Notes, Stream, is_action, note, peek
from tensor2robot.data.importers.streams import Settings, StreamEncoder
from tensor2robot.data.schema import TASK
from tensor2robot.data.sidecars import SIDECAR, write_sidecar
from tensor2robot.data.storage import STRINGS, DataLimits, Specs, describe, some
from tensor2robot.data.writers import Shard
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Description

_SHARD_BYTES = 2**27
_STAGING = ".partial-"
_FORMAT_VERSION = 2


class Destination:
    """A new folder of shards. All are hidden until the last is done, so no part poses as all.

    Args:
      folder: New or empty, or left by an import that was stopped.
      fingerprint: Stands for all that decides the records. Only the same one's work is taken up.

    Attributes:
      saved: What the stopped import last gave to `save`.
    """

    def __init__(self, folder: PathLike, fingerprint: str) -> None:
        self.folder = fs.normalize(folder)
        self._is_new = not fs.exists(self.folder)
        self._staging = os.path.join(self.folder, _STAGING + fingerprint)
        self._progress = os.path.join(self._staging, "progress.json")
        has_progress = fs.exists(self._progress)
        progress = fs.read_json(self._progress, DataError, _FORMAT_VERSION) if has_progress else {}
        self.saved: dict[str, Any] = progress.get("saved", {})
        self._splits: list[list[str]] = progress.get("splits", [])  # Those of each shard.
        self._is_moving: bool = progress.get("is_moving", False)
        self._shard: Shard | None = None
        self._unsaved_bytes = 0
        self._check_empty()

    def _check_empty(self) -> None:
        names = [name for name in fs.list_dir(self.folder) if not name.startswith(_STAGING)]
        is_file = fs.exists(self.folder) and not fs.is_dir(self.folder)
        if is_file or not (self._is_moving or all(map(is_ignored, names))):
            raise DataError(
                f"{self.folder}: expected a new or empty folder, found files. An import never "
                "overwrites: name another folder, or remove this one."
            )

    @property
    def is_due(self) -> bool:
        """Whether a shard's worth has been written since `save`."""
        return self._unsaved_bytes > _SHARD_BYTES

    def write(self, record: bytes, splits: Sequence[str]) -> None:
        if self._shard is None or sorted(splits) != self._splits[-1]:  # A split is whole shards.
            self._close_shard()
            self._shard = Shard(os.path.join(self._staging, str(len(self._splits))))
            self._splits.append(sorted(splits))
        self._shard.write(record)
        self._unsaved_bytes += len(record)

    def restart(self) -> None:
        """Forgets every record so far."""
        self._close_shard()
        fs.remove(self._staging)
        self._splits = []

    def _close_shard(self) -> None:
        if self._shard is not None:
            self._shard.publish()
        self._shard = None

    def save(self, state: Mapping[str, Any]) -> None:
        """Makes what was written outlast this process."""
        self._close_shard()
        progress = {"saved": state, "splits": self._splits, "is_moving": self._is_moving}
        fs.write_json(self._progress, progress, _FORMAT_VERSION)
        self._unsaved_bytes = 0

    def finish(self, state: Mapping[str, Any], specs: Specs, **details: Any) -> list[str]:
        """Moves the shards into place, beside a sidecar of their specs. Returns the splits."""
        self._check_empty()
        self._is_moving = True
        self.save(state)
        prefix = "episodes-" if any(spec.is_sequence for spec in specs.values()) else "records-"
        splits: dict[str, list[str]] = {}
        for index, shard_splits in enumerate(self._splits):
            name = f"{prefix}{index:05d}-of-{len(self._splits):05d}.tfrecord"
            if not fs.exists(target := os.path.join(self.folder, name)):
                fs.rename(os.path.join(self._staging, str(index)), target)
            for split in shard_splits:
                splits.setdefault(split, []).append(name)
        write_sidecar(self.folder, prefix, specs, splits=splits, **details)
        for name in fs.list_dir(self.folder):
            if name.startswith(_STAGING):
                fs.remove(os.path.join(self.folder, name))
        return sorted(splits)

    def discard(self) -> None:
        """Removes all that this import wrote."""
        with contextlib.suppress(DataError):  # A full disk may be why.
            self._close_shard()
        if not self._is_moving:
            fs.remove(self._staging)
        if self._is_new and not fs.list_dir(self.folder):
            fs.remove(self.folder)


_MAX_NOTES, _SECONDS_BETWEEN_LINES = 30, 10
_THREADS = min(8, os.cpu_count() or 1)
_TOO_LARGE = "Give --size or a lower --jpeg_quality, or --exclude a stream."

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Progress:
    """What the episodes so far have settled. It is saved as JSON, to go on after a stop.

    Attributes:
      num_done: The episodes that were stored or left out.
      checksum: Of their names and tasks.
      names: Of the episodes that were stored.
      counts: How many of those have each key.
      is_sequence: Whether each key has a value for each step.
      rates: Their steps a second.
      description: Their merged description's fields.
      firsts: What `Duplicates` has seen.
    """

    num_done: int = 0
    checksum: int = 0
    names: list[str] = dataclasses.field(default_factory=list)
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    is_sequence: dict[str, bool] = dataclasses.field(default_factory=dict)
    rates: list[float] = dataclasses.field(default_factory=list)
    description: dict[str, Any] = dataclasses.field(default_factory=dict)
    firsts: dict[str, str] = dataclasses.field(default_factory=dict)


class Writer:
    """Stores episodes after those that a stopped import of the same data had stored.

    Args:
      destination: The folder.
      settings: How values are stored.
      description: What the user says that the streams mean. It overrides what the episodes say.
      source: What is imported, for messages.
      can_resample: Whether the importer has the flag `--fps`.
    """

    def __init__(
        self,
        destination: Destination,
        settings: Settings,
        description: Description,
        source: str,
        can_resample: bool,
    ) -> None:
        self._destination, self._settings, self._given = destination, settings, description
        self._source, self._can_resample = source, can_resample
        saved = destination.saved
        self._progress = _Progress(**saved.get("progress", {}))
        self._encoders = {
            key: StreamEncoder.from_json(fields, settings)
            for key, fields in saved.get("encoders", {}).items()
        }
        self._notes, self._max_bytes = Notes(), DataLimits().max_record_bytes
        for text, names in saved.get("notes", {}).items():
            self._notes.add(text, *names)
        self._pool = concurrent.futures.ThreadPoolExecutor(_THREADS, "import")
        self._bar = tqdm(desc="Importing", unit=" episodes", delay=1, miniters=0, disable=None)
        self._is_writing, self._line_time = False, time.monotonic()

    def write(self, episodes: Iterable[Episode]) -> int:
        """Reads the episodes to their end, tells the user what was done, and returns how many."""
        try:
            with self._notes, self._bar:
                self._add_all(episodes)
            self._finish()
        except (KeyboardInterrupt, SystemExit):
            self._pool.shutdown(cancel_futures=True)
            if not self._is_writing:
                self._destination.save(self._state())
            _log.warning("Stopped. The same command goes on from here.")
            raise
        except Exception:  # Mending it may change the episodes before it too.
            self._destination.discard()
            raise
        finally:
            self._pool.shutdown(cancel_futures=True)
        return len(self._progress.names)

    def _add_all(self, episodes: Iterable[Episode]) -> None:
        progress = self._progress
        if progress.num_done:
            _log.info(f"Going on after the {progress.num_done:,} episodes that are stored already")
        checksum = count = 0
        for count, episode in enumerate(episodes, 1):
            checksum = zlib.crc32(ascii((episode.name, episode.task)).encode(), checksum)
            if count > progress.num_done:
                self._add(episode)
                progress.num_done, progress.checksum = count, checksum
                if self._destination.is_due:
                    self._destination.save(self._state())
                self._is_writing = False
            elif count == progress.num_done and checksum != progress.checksum:
                break
            self._bar.update()
        if (count, checksum) != (progress.num_done, progress.checksum):
            raise DataError(
                f"{self._source}: expected the same episodes as before the import was stopped, "
                "found others. Run it once more, to start from the beginning."
            )

    def _add(self, episode: Episode) -> None:
        progress, where = self._progress, f"Episode {episode.name}"
        self._check_rate(episode)
        description, orders = progress.description, sidecars.Orders()
        if episode.columns or episode.parts:
            own = {where: Description(None, episode.columns, episode.parts)}
            earlier = Description.from_json(description)
            merged, by_place = sidecars.merge_descriptions(own, earlier)
            description, orders = merged.to_json(), by_place[where]
        try:
            message, keys = self._encode(episode, orders)
        except (ConfigError, encoding.EpisodeTooLargeError) as error:
            raise DataError(f"{where}, {error}") from error
        self._is_writing = True  # Until the counts match the shard again, neither may be saved.
        if message is None or not self._keep_actions_whole(episode, keys):
            return
        self._destination.write(message.SerializeToString(deterministic=True), episode.splits)
        progress.names.append(episode.name)
        progress.description = description
        for key in keys:
            progress.counts[key] = progress.counts.get(key, 0) + 1
            progress.is_sequence[key] = key in episode.steps
        if episode.fps:
            progress.rates = sorted({*progress.rates, float(episode.fps)})
        if not episode.steps:
            return
        if first := Duplicates(firsts=progress.firsts).find_first(message, episode.name):
            note(f"the same steps as episode {first}", episode.name)

    def _check_rate(self, episode: Episode) -> None:
        rates = self._progress.rates
        for rate in {*rates[:1], *rates[-1:]} - {episode.fps}:
            try:
                Description(episode.fps or None).column_orders(Description(rate), episode.name)
            except DataError as error:
                fix = "Give --fps to resample them." if self._can_resample else "Import them apart."
                raise DataError(
                    f"Episode {episode.name}: expected {rate:g} steps a second, as in earlier "
                    f"episodes, found {episode.fps:g}. {fix}"
                ) from error

    def _keep_actions_whole(self, episode: Episode, keys: list[str]) -> bool:
        """Leaves out episodes that have no action, once any has one. They would read as zeros."""
        progress, reason = self._progress, "left out whole (it has no action, as the others do)"
        had_actions = any(map(is_action, progress.counts))
        if had_actions and not any(map(is_action, keys)):
            note(reason, episode.name)
            return False
        if progress.names and not had_actions and any(map(is_action, keys)):
            self._notes.add(reason, *progress.names)
            progress.names, progress.counts, progress.is_sequence, progress.firsts = [], {}, {}, {}
            self._destination.restart()
        return True

    def _encode(self, episode: Episode, orders: sidecars.Orders) -> tuple[Any, list[str]]:
        """Returns the record and its keys. The record is None if the episode is left out."""
        for key in episode.context:
            if key in episode.steps or (key == TASK and episode.steps):
                raise ConfigError(f"{key}: expected among its steps or in its context, found both")
        task = episode.task.encode(errors="replace") if episode.steps else None
        encoder = encoding.EpisodeEncoder(
            task, self._pool, 2 * _THREADS, self._max_bytes, _TOO_LARGE
        )
        lengths, context = {}, {key: [value] for key, value in episode.context.items()}
        for key, stream in {**episode.steps, **context}.items():
            try:
                lengths[key] = self._encode_stream(encoder, episode, key, stream, orders.get(key))
            except encoding.EpisodeTooLargeError:
                raise
            except DataError as error:
                if is_action(key):  # Without them it would teach a policy to give zeros.
                    note(f"left out whole, for its {key} ({error})", episode.name)
                    return None, []
                note(f"no {key} ({error})", episode.name)
                encoder.drop(key)
        steps = {key: length for key, length in lengths.items() if key in episode.steps}
        if len(set(steps.values())) > 1:
            problem = f"expected as many steps in every stream, found {steps}"
            note(f"left out whole ({problem}; read_video takes a count)", episode.name)
            return None, []
        if not (any(steps.values()) if episode.steps else lengths):
            note("left out whole (no steps)", episode.name)
            return None, []
        return encoder.to_message(context), list(lengths)

    def _encode_stream(
        self,
        encoder: encoding.EpisodeEncoder,
        episode: Episode,
        key: str,
        stream: Stream,
        order: list[int] | None,
    ) -> int:
        """Adds a stream to the encoder, and returns its number of steps."""
        if key not in self._encoders:
            head, stream = peek(stream)
            if not head:
                return 0
            self._encoders[key] = StreamEncoder.choose(
                episode, key, head[0], stream, self._settings
            )
        own, length, notes = self._encoders[key], 0, set[str]()
        blocks: Iterable[Any] = itertools.chain(own.split(stream), [None])
        for block, following in itertools.pairwise(blocks):
            encode = functools.partial(own.encode, block, order, notes)
            if following is None:  # Most streams are one block, which is not worth a thread.
                encoder.add({key: [encode()]})
            else:
                size = encoding.bound_size(own.spec, len(block))
                encoder.add({key: [encoding.Job(encode, size)]})
            length += len(block)
            self._show_progress()
        encoder.flush()
        for text in notes:
            note(text, episode.name)
        return length

    def _show_progress(self) -> None:
        self._bar.update(0)
        if self._bar.disable and time.monotonic() > self._line_time + _SECONDS_BETWEEN_LINES:
            self._line_time = time.monotonic()
            _log.info(f"Importing: {self._progress.num_done:,} so far")

    def _state(self) -> dict[str, Any]:
        return {
            "progress": vars(self._progress),
            "encoders": {key: encoder.to_json() for key, encoder in self._encoders.items()},
            "notes": {text: list(names) for text, names in self._notes.episodes.items()},
        }

    def _finish(self) -> None:
        notes, total = self._notes.lines(), len(self._progress.names)
        if not total:
            raise DataError(_format_list(f"{self._source}: expected episodes, found none.", notes))
        specs: Specs = {}
        for key, count in self._progress.counts.items():
            is_sequence = self._progress.is_sequence[key]
            specs[key] = self._encoders[key].spec.replace(
                name=None, is_sequence=is_sequence, is_optional=count < total
            )
            if count < total:
                notes.append(f"{key} is in only {count:,} of {total:,} episodes")
        description, changes = self._describe(specs), self._list_changes()
        if any(spec.is_sequence for spec in specs.values()):
            specs = {TASK: ArraySpec((), STRINGS), **specs}
        self._is_writing = True
        details = {**description.to_json(), "changes": changes, "notes": notes}
        splits = self._destination.finish(self._state(), specs, **details)

        _log.info("\n  ".join(["Stored:", *(f"{k}: {describe(s)}" for k, s in specs.items())]))
        if lines := sidecars.format_description(description):
            _log.info(_format_list("Described as (--description corrects this):", lines))
        if changes:
            _log.info(_format_list("Changed on the way:", changes))
        if len(splits) > 1:
            folder = self._destination.folder
            _log.info(f"Splits: {some(splits, str)}. {folder}:{splits[0]} names one.")
        if notes:
            _log.warning(_format_list(f"Left out of {self._source}, or worth a look:", notes))

    def _describe(self, specs: Specs) -> Description:
        rates = self._progress.rates
        cameras = {key: own.camera for key, own in self._encoders.items() if own.camera}
        found = Description(rates[len(rates) // 2] if rates else None, cameras=cameras)
        found = found.fill(Description.from_json(self._progress.description))
        description = self._given.fill(found.select({key: key for key in specs}))
        sidecars.check_sizes(description, specs, self._source)
        return description

    def _list_changes(self) -> list[str]:
        """A line for each thing that was done to values, with the keys that it was done to."""
        moves = collections.defaultdict[str, dict[str, float]](dict)
        for key in self._progress.counts:
            for change, moved in self._encoders[key].changes.items():
                moves[change][key] = moved
        lines = []
        for change, keys in moves.items():
            most = max(keys.values())
            size = f"; values moved by up to {most:.2g}" if most else ""
            lines.append(f"{', '.join(keys)}: {change}{size}")
        return lines


def _format_list(title: str, lines: list[str]) -> str:
    if len(lines) > _MAX_NOTES:
        lines = [*lines[:_MAX_NOTES], f"and {len(lines) - _MAX_NOTES} more, in {SIDECAR}"]
    return "\n  ".join([title, *lines])
