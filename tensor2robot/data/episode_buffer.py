"""The episode that is being recorded: its steps, encoded as they come."""

import collections
from collections.abc import Mapping
from concurrent.futures import Executor, Future

import numpy as np

from tensor2robot.data import encoding, pictures
from tensor2robot.data.limits import DataLimits
from tensor2robot.data.messages import SequenceExample
from tensor2robot.data.schema import TASK
from tensor2robot.data.storage import STRINGS, Specs, is_image
from tensor2robot.errors import DataError

_MAX_BACKLOG = 256  # Frames that wait as raw pixels. Past this, adding waits too.
_MAX_PROTOBUF_BYTES = 2**31 - 1
_KEY_OVERHEAD = 32  # Bytes of tags and lengths around one key's steps, at most.


class EpisodeBuffer:
    """Holds each key's steps as pieces of a serialised feature list, and counts their bytes."""

    def __init__(self, task: bytes, pool: Executor, jpeg_quality: int) -> None:
        self.num_steps = 0
        self._task, self._pool, self._jpeg_quality = task, pool, jpeg_quality
        self._pieces: dict[str, list[bytes | Future[bytes]]] = {}
        self._size = len(task) + 2 * _KEY_OVERHEAD  # With the most that the backlog can come to.
        self._backlog: collections.deque[tuple[Future[bytes], int]] = collections.deque()

    def add(
        self,
        specs: Specs,
        arrays: Mapping[str, np.ndarray],
        count: int,
        redo: Mapping[str, np.ndarray],
    ) -> None:
        """Adds `count` checked steps, or raises and changes nothing.

        `redo` has, for keys whose spec has changed, all their earlier steps.
        """
        keys = encoding.by_record_key(specs, arrays)
        added: dict[str, list[bytes | Future[bytes]]] = {}
        frames, growth = [], 0
        for spec in specs.values():
            name = str(spec.name)
            if name in added:
                continue
            pieces = added[name] = []
            growth += 0 if name in self._pieces else len(name.encode()) + _KEY_OVERHEAD
            if name not in keys:
                pieces.append(encoding.to_blank_steps(spec, count))
                continue
            spec, steps = specs[keys[name]], arrays[keys[name]]
            if is_image(spec) and steps.dtype != STRINGS:
                pictures.check_encodable(steps, spec)
                for frame in steps[:, None]:
                    future = self._pool.submit(
                        encoding.to_feature_list, spec, frame, self._jpeg_quality
                    )
                    pieces.append(future)
                    frames.append((future, 4 * frame.nbytes + 2048 * frame[..., 0, 0, 0].size))
                continue
            if name in redo:
                steps = np.concatenate([redo[name], steps])
                growth -= sum(len(_done(piece)) for piece in self._pieces.get(name, []))
            pieces.append(encoding.to_feature_list(spec, steps, self._jpeg_quality))
        growth += sum(len(p) for pieces in added.values() for p in pieces if isinstance(p, bytes))
        self._check_room(growth, frames)
        for name, pieces in added.items():
            if name in redo:
                self._pieces[name] = []
            self._pieces.setdefault(name, []).extend(pieces)
        self._size += growth + sum(most for _, most in frames)
        self._backlog += frames
        self.num_steps += count
        self._settle(_MAX_BACKLOG)

    def _check_room(self, growth: int, frames: list[tuple[Future[bytes], int]]) -> None:
        limit = min(DataLimits().max_record_bytes, _MAX_PROTOBUF_BYTES)
        if self._size + growth + sum(most for _, most in frames) <= limit:
            return
        self._settle(0)
        if (size := self._size + growth + sum(len(f.result()) for f, _ in frames)) > limit:
            raise DataError(
                f"Expected an episode of at most {limit:,} bytes, found that this would make it "
                f"{size:,}. Its first {self.num_steps:,} steps are kept: end it and start another, "
                "or raise DataLimits.max_record_bytes, up to 2 GiB, for writing and reading."
            )

    def _settle(self, max_backlog: int) -> None:
        """Counts the true size of frames that are encoded, and waits for those past the backlog."""
        while self._backlog and (len(self._backlog) > max_backlog or self._backlog[0][0].done()):
            future, most = self._backlog[0]
            self._size += len(future.result()) - most
            self._backlog.popleft()

    def to_record(self) -> bytes:
        """The episode as a serialised SequenceExample."""
        episode = SequenceExample()
        episode.context.feature[TASK].bytes_list.value.append(self._task)
        for name, pieces in self._pieces.items():
            steps = episode.feature_lists.feature_list[name]
            for piece in pieces:
                steps.MergeFromString(_done(piece))
        return bytes(episode.SerializeToString(deterministic=True))


def _done(piece: "bytes | Future[bytes]") -> bytes:
    return piece if isinstance(piece, bytes) else piece.result()
