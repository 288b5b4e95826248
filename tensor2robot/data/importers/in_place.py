"""Describing what an importer would store, without storing it."""

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from tensor2robot._internal import fs
from tensor2robot.data.findings import Findings
from tensor2robot.data.importers import registry
from tensor2robot.data.importers.episode import Episode, Stream, checked, peek, value_of
from tensor2robot.data.importers.files import as_paths
from tensor2robot.data.importers.importing import local_paths
from tensor2robot.data.importers.notes import Notes, note
from tensor2robot.data.importers.selection import with_task
from tensor2robot.data.importers.stream_encoder import Settings, StreamEncoder
from tensor2robot.data.sidecars import SIDECAR
from tensor2robot.data.storage import STRINGS, is_image, known_size
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs.array_spec import to_array

_MAX_READ = 2**10  # Numbers in a step. Of larger streams, as of pictures, only samples are read.


def find_importer(paths: Sequence[str]) -> str | None:
    """The importer that recognises the first path, unless that holds records."""
    path = as_paths(local_paths(paths))[0]
    if not path.exists() or any(n == SIDECAR or ".tfrecord" in n for n in fs.list_dir(path)):
        return None
    with Notes():
        return registry.recognize(path)


def _episodes(importer: str, paths: Sequence[str]) -> Iterator[Episode]:
    function = registry.load(importer)
    takes_many = registry.options_of(function)[0].is_list
    if len(paths) > 1 and not takes_many:
        raise ConfigError(f"The format {importer!r}: expected one path, found {len(paths)}")
    return checked(function(local_paths(paths if takes_many else paths[0])))


def read_some(importer: str, paths: Sequence[str], numbers: Collection[int]) -> Iterator[Episode]:
    """Yields the episodes that have these numbers. What they leave out has been said already."""
    with Notes():
        episodes = itertools.islice(_episodes(importer, paths), max(numbers, default=-1) + 1)
        yield from (episode for number, episode in enumerate(episodes) if number in numbers)


def inspect_source(
    importer: str,
    paths: Sequence[str],
    task_key: str | None = None,
    min_episodes: int | None = None,
    max_records: int | None = None,
) -> dict[str, Any]:
    """Like `inspect_dataset`, for data that has not been imported."""
    scan = _Scan()
    with Notes() as notes:
        episodes = itertools.islice(_episodes(importer, paths), max_records)
        for episode in tqdm(episodes, "Reading", unit=" episodes", delay=2, disable=None):
            scan.add(with_task(episode, task_key) if task_key else episode)
    found = scan.findings
    if not found.count:
        raise DataError(
            "\n  ".join([f"{paths[0]}: expected episodes, found none.", *notes.lines()])
        )
    if is_complete := max_records is None or found.count < max_records:
        found.check_tasks(min_episodes, "episodes")
    return {
        "complete": is_complete,
        "format": importer,
        "importer": importer,
        "files": list(paths),
        "unreadable_keys": [],
        "notes": notes.lines(),
        **scan.report(),
    }


class _Scan:
    def __init__(self) -> None:
        self.findings = Findings()
        self._specs: dict[str, Any] = {}
        self._counts = collections.Counter[str]()
        self._rates = collections.defaultdict[str | None, list[float]](list)
        self._columns: dict[str, Sequence[str]] = {}
        self._splits: set[str] = set()

    def add(self, episode: Episode) -> None:
        place, lengths = f"episode {episode.name}", dict[str, int]()
        context = {key: [value] for key, value in episode.context.items()}
        for key, stream in {**episode.steps, **context}.items():
            try:
                length = self._add_stream(key, stream, key in episode.steps, place)
            except DataError as error:
                note(f"no {key} ({error})", episode.name)
                continue
            self._counts[key] += 1
            lengths |= {key: length} if length is not None and key in episode.steps else {}
        self.findings.add_record(episode.task if episode.steps else None, lengths, place)
        for key_or_none, rate in [*episode.rates.items(), (None, episode.fps)]:
            self._rates[key_or_none] += [rate] if rate else []
        self._columns = {**episode.columns, **self._columns}
        self._splits.update(episode.splits)

    def _add_stream(self, key: str, stream: Stream, is_sequence: bool, place: str) -> int | None:
        """Returns its length, unless only decoding all of it would tell."""
        length = len(stream) if isinstance(stream, Sequence | np.ndarray) else None
        if key not in self._specs or length is None:
            head, stream = peek(stream)
            if not head:
                return 0
            if key not in self._specs:
                spec = StreamEncoder.choose(key, head[0], stream, Settings()).spec
                self._specs[key] = spec.replace(is_sequence=is_sequence)
        spec = self._specs[key]
        if is_image(spec) or spec.dtype == STRINGS:
            return length
        is_large = known_size(spec.shape) > _MAX_READ
        try:
            values = to_array(
                [value_of(step) for step in itertools.islice(stream, 1 if is_large else None)]
            )
        except ValueError as error:
            raise DataError(str(error)) from error
        if values.shape[1:] != spec.shape and len(values):
            raise DataError(f"expected {spec}, found steps of the shape {list(values.shape[1:])}")
        if values.dtype != STRINGS:
            self.findings.add_values(key, values, len(values) if is_sequence else None, place)
        return length if is_large else len(values)

    def report(self) -> dict[str, Any]:
        report = self.findings.report(self._specs, self._columns)
        rates = {key: sorted(found)[len(found) // 2] for key, found in self._rates.items() if found}
        for key, fields in report["keys"].items():
            fields |= {"records": self._counts[key], "image_sizes": [], "rate": rates.get(key)}
        return {"fps": rates.get(None), "splits": sorted(self._splits), **report}
