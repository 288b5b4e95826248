"""The one writer, which stores what any importer yields."""

import logging
import time
import zlib
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from tensor2robot.data.importers.destination import Destination
from tensor2robot.data.importers.episode import Episode
from tensor2robot.data.importers.notes import Notes, some
from tensor2robot.data.importers.record_encoder import RecordEncoder
from tensor2robot.data.importers.stream_encoder import Settings
from tensor2robot.data.sidecars import SIDECAR
from tensor2robot.data.storage import describe
from tensor2robot.errors import DataError

_MAX_NOTES, _SECONDS_BETWEEN_LINES = 30, 10
_LOG = logging.getLogger("tensor2robot")


class Writer:
    """Stores episodes after those that a stopped import of the same data had stored."""

    def __init__(self, destination: Destination, settings: Settings, source: str) -> None:
        self._destination, self._source, self._notes = destination, source, Notes()
        saved = destination.saved
        self._bar = tqdm(desc="Importing", unit=" episodes", delay=1, miniters=0, disable=None)
        self._encoder = RecordEncoder(settings, saved.get("encoder", {}), self._show_progress)
        for text, names in saved.get("notes", {}).items():
            self._notes.add(text, *names)
        self._num_done, self._checksum = saved.get("num_done", 0), saved.get("checksum", 0)
        self._rates: set[float] = set()
        self._is_writing, self._line_time = False, time.monotonic()

    def write(self, episodes: Iterable[Episode]) -> int:
        """Reads the episodes to their end, tells the user what was done, and returns how many."""
        try:
            with self._notes, self._bar:
                self._add_all(episodes)
            self._finish()
        except (KeyboardInterrupt, SystemExit):
            if not self._is_writing:
                self._destination.save(self._state())
            _LOG.warning("Stopped. The same command goes on from here.")
            raise
        except Exception:  # Mending it may change the episodes before it too.
            self._destination.discard()
            raise
        finally:
            self._encoder.close()
        return self._encoder.num_records

    def _add_all(self, episodes: Iterable[Episode]) -> None:
        if self._num_done:
            _LOG.info(f"Going on after the {self._num_done:,} episodes that are stored already")
        checksum = count = 0
        for count, episode in enumerate(episodes, 1):
            checksum = zlib.crc32(ascii((episode.name, episode.task)).encode(), checksum)
            self._rates |= {float(episode.fps)} if episode.fps else set()
            if count > self._num_done:
                self._add(episode, checksum)
            elif count == self._num_done and checksum != self._checksum:
                break
            self._bar.update()
        if (count, checksum) != (self._num_done, self._checksum):
            raise DataError(
                f"{self._source}: expected the same episodes as before the import was stopped, "
                "found others. Run it once more, to start from the beginning."
            )

    def _add(self, episode: Episode, checksum: int) -> None:
        encoded = self._encoder.encode(episode)
        self._is_writing = True  # Until the counts match the shard again, neither may be saved.
        if encoded:
            record, count = encoded
            self._destination.write(record, episode.splits)
            count()
        self._num_done, self._checksum = self._num_done + 1, checksum
        if self._destination.is_due:
            self._destination.save(self._state())
        self._is_writing = False

    def _show_progress(self) -> None:
        self._bar.update(0)
        if self._bar.disable and time.monotonic() > self._line_time + _SECONDS_BETWEEN_LINES:
            self._line_time = time.monotonic()
            _LOG.info(f"Importing: {self._num_done:,} so far")

    def _state(self) -> dict[str, Any]:
        return {
            "encoder": self._encoder.state(),
            "notes": {text: list(names) for text, names in self._notes.episodes.items()},
            "num_done": self._num_done,
            "checksum": self._checksum,
        }

    def _finish(self) -> None:
        encoder, rates = self._encoder, sorted(self._rates)
        notes = self._notes.lines() + encoder.absences()
        if not encoder.num_records:
            raise DataError(_listed(f"{self._source}: expected episodes, found none.", notes))
        if rates and rates[-1] > 1.1 * rates[0]:
            notes.append(f"the episodes have from {rates[0]:g} to {rates[-1]:g} steps a second")
        specs, changes = encoder.specs(), encoder.changes()
        details = {"columns": encoder.columns, "changes": changes, "notes": notes}
        fps = rates[len(rates) // 2] if rates else None
        self._is_writing = True
        splits = self._destination.finish(self._state(), specs, fps=fps, **details)
        lines = [
            f"{key}: {describe(spec.replace(is_sequence=False))}"
            + (f" ({', '.join(encoder.columns[key])})" if key in encoder.columns else "")
            for key, spec in specs.items()
        ]
        _LOG.info("\n  ".join(["Stored:", *lines]))
        if changes:
            _LOG.info(_listed("Changed on the way:", changes))
        if len(splits) > 1:
            folder = self._destination.folder
            _LOG.info(f"Splits: {some(splits)}. {folder}:{splits[0]} names one, and {folder} all.")
        if notes:
            _LOG.warning(_listed(f"Left out of {self._source}, or worth a look:", notes))


def _listed(title: str, lines: list[str]) -> str:
    more = [f"and {len(lines) - _MAX_NOTES} more, in {SIDECAR}"] * (len(lines) > _MAX_NOTES)
    return "\n  ".join([title, *lines[:_MAX_NOTES], *more])
