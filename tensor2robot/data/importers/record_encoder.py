"""Episodes to records, on every core."""

import collections
import concurrent.futures
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensor2robot.data.importers.episode import Episode, Stream, is_action, peek
from tensor2robot.data.importers.notes import note
from tensor2robot.data.importers.stream_encoder import Settings, StreamEncoder
from tensor2robot.data.limits import DataLimits
from tensor2robot.data.messages import FeatureList, SequenceExample
from tensor2robot.data.schema import TASK
from tensor2robot.data.storage import STRINGS, Specs
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs.array_spec import ArraySpec

_THREADS = min(8, os.cpu_count() or 1)
_BOOKKEEPING = ("episode_index", "index", "task_index")  # A copied episode is given new ones.


class RecordEncoder:
    """Encodes a data set's episodes, and remembers what the later ones must agree with.

    Args:
      settings: What may be lost.
      state: What `state` returned, to go on from there.
      on_progress: Called after each block of steps.
    """

    def __init__(
        self, settings: Settings, state: Mapping[str, Any], on_progress: Callable[[], Any]
    ) -> None:
        self._settings, self._on_progress = settings, on_progress
        self._pool = concurrent.futures.ThreadPoolExecutor(_THREADS, "import")
        self._max_bytes = DataLimits().max_record_bytes
        saved = state.get("encoders", {})
        self._encoders = {k: StreamEncoder.from_json(v, settings) for k, v in saved.items()}
        self._is_sequence: dict[str, bool] = state.get("is_sequence", {})
        self._counts = collections.Counter[str](state.get("counts", {}))
        self._digests: dict[str, str] = state.get("digests", {})
        self.columns: dict[str, list[str]] = state.get("columns", {})
        self.num_records: int = state.get("num_records", 0)

    def state(self) -> dict[str, Any]:
        return {
            "encoders": {key: encoder.to_json() for key, encoder in self._encoders.items()},
            "is_sequence": self._is_sequence,
            "counts": self._counts,
            "digests": self._digests,
            "columns": self.columns,
            "num_records": self.num_records,
        }

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def specs(self) -> Specs:
        """The specs of what was written. A key that some episodes lack is optional."""
        specs = {
            key: self._encoders[key].spec.replace(
                name=None,
                is_sequence=is_sequence,
                is_optional=self._counts[key] < self.num_records,
            )
            for key, is_sequence in self._is_sequence.items()
        }
        return {TASK: ArraySpec((), STRINGS), **specs} if any(self._is_sequence.values()) else specs

    def changes(self) -> list[str]:
        """A line for each thing that was done to values, with the keys that it was done to."""
        moves: dict[str, dict[str, float]] = {}
        for key in self._is_sequence:
            for change, moved in self._encoders[key].changes.items():
                moves.setdefault(change, {})[key] = moved
        return [
            f"{', '.join(keys)}: {change}" + (f"; values moved by up to {most:.2g}" if most else "")
            for change, keys in moves.items()
            for most in [max(keys.values())]
        ]

    def absences(self) -> list[str]:
        return [
            f"{key} is in only {count:,} of {self.num_records:,} episodes"
            for key, count in self._counts.items()
            if count < self.num_records
        ]

    def encode(self, episode: Episode) -> tuple[bytes, Callable[[], None]] | None:
        """Returns a record, and what to call once it is written. None: the episode is left out."""
        example, lengths, digest = SequenceExample(), {}, hashlib.blake2b(digest_size=8)
        context = {key: [value] for key, value in episode.context.items()}
        if twice := [
            key for key in context if key in episode.steps or (key == TASK and episode.steps)
        ]:
            raise DataError(f"Episode {episode.name}: {twice[0]!r} cannot also be in its context")
        size, is_sequence = 0, {}
        for key, stream in {**episode.steps, **context}.items():
            try:
                length, steps = self._stream(episode, key, stream, self._max_bytes - size)
            except ConfigError as error:
                raise DataError(f"Episode {episode.name}, {error}") from error
            except DataError as error:
                if is_action(key):  # Without them it would teach a policy to give zeros.
                    note(f"left out whole, for its {key} ({error})", episode.name)
                    return None
                note(f"no {key} ({error})", episode.name)
                continue
            size, is_sequence[key] = size + len(steps), key not in context
            if key in context:
                example.context.feature[key].CopyFrom(FeatureList.FromString(steps).feature[0])
                continue
            lengths[key] = length
            example.feature_lists.feature_list[key].MergeFromString(steps)
            digest.update(b"" if key in _BOOKKEEPING else steps)
        if len(set(lengths.values())) > 1:
            raise DataError(
                f"Episode {episode.name}: expected as many steps in every stream, found {lengths}. "
                "Cut them to one length in the importer; read_video takes a count."
            )
        if not (any(lengths.values()) if episode.steps else is_sequence):
            note("left out whole (no steps)", episode.name)
            return None
        if lengths:
            example.context.feature[TASK].bytes_list.value.append(
                episode.task.encode(errors="replace")
            )
        self._check_columns(episode, lengths)
        record = example.SerializeToString(deterministic=True)
        if len(record) > self._max_bytes:
            raise DataError(f"Episode {episode.name}, {self._too_large()}")

        def count() -> None:
            self._is_sequence |= is_sequence
            self._counts.update(is_sequence.keys())
            self.num_records += 1
            if lengths and (first := self._digests.get(digest.hexdigest())):
                note(
                    f"the same steps as episode {first}; keep them out of different splits",
                    episode.name,
                )
            elif lengths:
                self._digests[digest.hexdigest()] = episode.name

        return record, count

    def _check_columns(self, episode: Episode, lengths: Mapping[str, int]) -> None:
        for key, names in episode.columns.items():
            if key in lengths and self.columns.setdefault(key, list(names)) != list(names):
                raise DataError(
                    f"Episode {episode.name}, {key}: expected the numbers {self.columns[key]} as "
                    f"in earlier episodes, found {list(names)}. Import them apart, or --exclude it."
                )

    def _too_large(self) -> ConfigError:
        return ConfigError(
            f"in all: expected at most {self._max_bytes:,} bytes (DataLimits.max_record_bytes), "
            "found more. Give --size or a lower --jpeg_quality, or --exclude a stream."
        )

    def _stream(self, episode: Episode, key: str, stream: Stream, room: int) -> tuple[int, bytes]:
        if key not in self._encoders:
            head, stream = peek(stream)
            if not head:
                return 0, b""
            if key in episode.specs:
                spec = ArraySpec.of(episode.specs[key]).replace(name=key, is_sequence=False)
                self._encoders[key] = StreamEncoder(spec, self._settings, is_given=True)
            else:
                self._encoders[key] = StreamEncoder.choose(key, head[0], stream, self._settings)
        encoder, length, parts = self._encoders[key], 0, []
        for count, steps, changes in self._map(encoder.encode, encoder.blocks(stream)):
            length, room = length + count, room - len(steps)
            if room < 0:
                raise self._too_large()
            parts.append(steps)
            for change, moved in changes.items():
                encoder.changes[change] = max(moved, encoder.changes.get(change, 0))
            self._on_progress()
        return length, b"".join(parts)

    def _map(self, function: Callable[[Any], Any], blocks: Iterator[Any]) -> Iterator[Any]:
        """Like `Executor.map`, but reads only a little ahead, and does the last block itself."""
        waiting = collections.deque[concurrent.futures.Future[Any]]()
        last = next(blocks, None)
        for block in blocks:
            waiting.append(self._pool.submit(function, last))
            last = block
            if len(waiting) > 2 * _THREADS:
                yield waiting.popleft().result()
        results = [] if last is None else [function(last)]
        yield from (future.result() for future in waiting)
        yield from results
