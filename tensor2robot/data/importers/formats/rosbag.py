"""ROS 1 and ROS 2 bags. Each recording is an episode, with its topics put on one clock."""

import bisect
import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensor2robot.data.importers import files
from tensor2robot.data.importers.actions import name_targets
from tensor2robot.data.importers.episode import Episode, matches, note
from tensor2robot.data.importers.formats._ros_messages import TRAJECTORY, TWIST, Field
from tensor2robot.data.importers.formats._ros_recording import (
    Recording,
    group_splits,
    is_ros1_file,
    is_ros2_file,
)
from tensor2robot.errors import ConfigError, DataError, did_you_mean
from tensor2robot.specs.description import Part

_SECOND = 10**9
_MAX_STEPS = 10**7
_ROS_OWN = ("/rosout", "/rosout_agg", "/parameter_events", "/clock", "/diagnostics*", "/events")


def recognizes(path: Path) -> bool:
    return any(map(_is_bag, files.walk(path, _is_bag)))


def read_episodes(
    source: files.Sources,
    fps: float | None = None,
    topics: Sequence[str] = (),
    clock: str | None = None,
    join_splits: bool = True,
    max_gap: float | None = None,
    swap_red_blue: bool = False,
) -> Iterator[Episode]:
    """ROS 1 or ROS 2 bags (.bag, sqlite3 or MCAP), each recording as one episode.

    Args:
      source: Bags, or folders of them.
      fps: Steps a second. By default there is a step for each message of one topic.
      topics: Reads only these, and waits for each to begin. Each is a topic, a namespace or a glob.
      clock: That one topic. By default a camera, or else joint states, or else the slowest.
      join_splits: Whether files that the recorder split, NAME_0, NAME_1 and so on, are one episode.
      max_gap: The longest silence of a topic, in seconds, through which its last message is held.
        A longer one divides the episode. By default 1, or five of the topic's usual waits.
      swap_red_blue: Whether 8UC3 images, whose order ROS leaves open, hold blue first.
    """
    if max_gap is not None and not max_gap > 0:
        raise ConfigError(f"max_gap: expected seconds above 0, or inf; found {max_gap}")
    if fps is not None and (clock or not 0 < fps < math.inf):
        raise ConfigError(f"fps: expected a number above 0, and then no clock; found {fps}")
    bags = files.find(
        source, _is_bag, "ROS bags (.bag, .db3, .mcap, or a folder with metadata.yaml)"
    )
    files.note_holes(bags.values())
    for paths in group_splits(bags, join_splits):
        name = bags[paths[0]]
        with contextlib.ExitStack() as stack:
            try:
                recording = Recording(paths, name, stack)
                tracks = _read(recording, topics, name)
                times, rate = _choose_times(recording, tracks, name, fps, clock, bool(topics))
            except DataError as error:
                note(f"left out whole ({error})", name)
                continue
            runs = _split_at_gaps(tracks, times, max_gap, name)
            for number, run in enumerate(runs, 1):
                yield _sample(recording, tracks, run, swap_red_blue).replace(
                    task=paths[0].absolute().parent.name,
                    name=f"{name}, piece {number}" if len(runs) > 1 else name,
                    fps=rate or None,
                )


def _is_bag(path: Path) -> bool:
    if path.is_dir():
        metadata = path / "metadata.yaml"  # A recorder that was killed leaves it empty, or none.
        is_listed = metadata.is_file() and metadata.stat().st_size > 0
        return is_listed and any(map(is_ros2_file, path.iterdir()))
    return is_ros1_file(path) or path.suffix.lower() in (".db3", ".mcap")


@dataclasses.dataclass
class _Track:
    """When one stream, or one joint of it, was received, and what it held unless that is large."""

    topic: str
    field: Field
    times: list[int] = dataclasses.field(default_factory=list)
    values: list[Any] = dataclasses.field(default_factory=list)

    def drop_after(self, time: int) -> None:
        """Forgets the points of a trajectory that had not taken effect by then."""
        count = bisect.bisect_right(self.times, time)
        del self.times[count:], self.values[count:]

    def latest(self, times: np.ndarray) -> np.ndarray:
        """The index of the last message that had come at each time."""
        return np.searchsorted(self.times, times, side="right") - 1

    def rate(self) -> float:
        """Messages a second, or 0 if they all came at once."""
        span = self.times[-1] - self.times[0]
        return float(f"{_SECOND * (len(set(self.times)) - 1) / span:.3g}") if span else 0.0


Tracks = dict[str, dict[str, _Track]]  # By key, and then by joint, or "" for the whole.


def _read(recording: Recording, patterns: Sequence[str], name: str) -> Tracks:
    for pattern in patterns:
        if not any(matches(topic, pattern) for topic in recording.types):
            raise DataError(
                f"it has no topic {pattern}.{did_you_mean(pattern, recording.types)}".rstrip(".")
            )
    topics = [t for t in recording.types if any(matches(t, p) for p in patterns or ["*"])]
    for topic in list(topics):
        if not patterns and any(matches(topic, pattern) for pattern in _ROS_OWN):
            note(f"no {topic.strip('/')} (ROS's own housekeeping; --topics can name it)")
            topics.remove(topic)
    tracks: Tracks = collections.defaultdict(dict)
    faults, empty, heard = {}, {}, dict[str, int]()
    for topic, time, fields in recording.messages(topics):
        heard[topic] = max(time, heard.get(topic, time))
        for field in fields:
            key = topic.strip("/") + field.key
            if isinstance(field.value, DataError):
                faults[key] = str(field.value)
            elif field.value is None:
                empty[key] = "it is empty"
            else:
                for joint, value in field.by_joint():
                    if joint not in tracks[key]:
                        tracks[key][joint] = _Track(topic, field)
                    track = tracks[key][joint]
                    if field.kind == TRAJECTORY and not field.delay:
                        track.drop_after(heard[topic])
                    track.times.append(heard[topic] + field.delay)
                    track.values.append(None if callable(value) else value)
    faults |= {topic.strip("/"): "it has no messages" for topic in topics if topic not in heard}
    for key, joints in tracks.items():
        for track in joints.values():
            track.drop_after(max(heard.values()))
        if len({np.shape(value) for track in joints.values() for value in track.values}) > 1:
            faults[key] = "its length changes from message to message"
        elif key in empty and "" in joints:
            faults[key] = "some of its messages are empty"
    for key, reason in ({k: v for k, v in empty.items() if k not in tracks} | faults).items():
        note(f"no {key} ({reason})", name)
    return {key: tracks[key] for key in sorted(tracks) if key not in faults}


def _choose_times(
    recording: Recording,
    tracks: Tracks,
    name: str,
    fps: float | None,
    clock: str | None,
    waits: bool,
) -> tuple[np.ndarray, float]:
    """Returns the steps' times and their rate, and removes the tracks that begin too late."""
    if not tracks:
        raise DataError("no topic holds values that can be read")
    lead = _choose_clock(recording, tracks, clock)
    patience = max(_SECOND, (lead.times[-1] - lead.times[0]) // 10)
    begins = {key: max(t.times[0] for t in joints.values()) for key, joints in tracks.items()}
    for key, begin in begins.items():
        if not waits and begin > lead.times[0] + patience:
            note(f"no {key} (it begins late; name it in --topics to begin the episode there)", name)
            del tracks[key]
    start = max([lead.times[0], *(begins[key] for key in tracks)])
    if lead.latest(np.array(start)) > 0:
        seconds = math.ceil((start - lead.times[0]) / _SECOND)
        note(f"left out the start, up to {seconds} s, until every topic had begun", name)
    if fps:
        end = max(track.times[-1] for joints in tracks.values() for track in joints.values())
        count = int((end - start) * fps / _SECOND + 1e-6) + 1
        if count > _MAX_STEPS:
            raise DataError(
                f"expected at most {_MAX_STEPS:,} steps, found {count:,}: its clock may jump"
            )
        times = start + np.rint(np.arange(count) * (_SECOND / fps)).astype(np.int64)
    else:
        # Topics that are sent together arrive one after another. Each step waits as long after its
        # message as the first had to, but never until the next, so that each message has one step.
        ticks = np.unique(lead.times[lead.latest(np.array(start)) :])
        times = ticks + (start - ticks[0])
        times[:-1] = np.minimum(times[:-1], ticks[1:] - 1)
        fps = lead.rate()
        note(f"a step for each message of {lead.topic} (--fps or --clock chooses otherwise)")
    return times, fps


def _sample(recording: Recording, tracks: Tracks, times: np.ndarray, swaps: bool) -> Episode:
    """Returns the last value that each track had at each time."""
    steps: dict[str, Any] = {}
    columns, is_depth, fields = {}, {}, {}
    for key, joints in tracks.items():
        names = sorted(joints, key=files.natural_order)
        first = joints[names[0]]
        field = fields[key] = first.field
        if callable(field.value):
            steps[key] = _read_again(recording, first, first.latest(times))
            if field.kind.upper() == "8UC3" and swaps:
                steps[key] = (functools.partial(_swap_channels, read) for read in steps[key])
            elif field.kind.upper() == "8UC3":
                note(f"{key} is 8UC3, and is taken for RGB (--swap_red_blue takes it for BGR)")
            if field.kind.lower().startswith(("rgb", "bgr", "yuv", "uyvy", "yuyv")):
                is_depth[key] = False
            elif field.kind.upper() in ("16UC1", "32FC1", "64FC1"):
                is_depth[key] = True
            continue
        values = [np.array(joints[n].values)[joints[n].latest(times)] for n in names]
        steps[key] = np.stack(values, axis=-1) if field.is_by_name else values[0]
        if field.columns:
            columns[key] = names if field.is_by_name else field.columns
    steps.setdefault("timestamp", (times - times[0]) / _SECOND)
    rates = {key: min(track.rate() for track in joints.values()) for key, joints in tracks.items()}
    parts = _find_parts(fields, columns)
    return Episode(steps, columns=columns, rates=rates, parts=parts, is_depth=is_depth)


def _swap_channels(read: Callable[[], np.ndarray]) -> np.ndarray:
    return read()[..., ::-1]


def _find_parts(fields: dict[str, Field], columns: dict[str, Any]) -> dict[str, list[Part]]:
    """What the messages' types say: a twist is a velocity, and a trajectory holds targets."""
    parts = {}
    for key, field in fields.items():
        if field.kind == TWIST:
            parts[key] = [Part(3, unit=unit, control="change") for unit in ("m/s", "rad/s")]
        elif field.kind == TRAJECTORY and key.endswith("/positions") and key in columns:
            parts[key] = [Part(len(columns[key]), control="target")]
            states = [k for k in columns if k.endswith("/position") and fields[k].is_by_name]
            if states := [k for k in states if set(columns[key]) <= set(columns[k])]:
                parts[key] = name_targets(columns[key], states[0], columns[states[0]])
    return parts


def _choose_clock(recording: Recording, tracks: Tracks, clock: str | None) -> _Track:
    """The track whose messages set the steps when there is no `fps`."""
    every = [track for joints in tracks.values() for track in joints.values()]
    if clock:
        if named := [track for track in every if matches(track.topic, clock)]:
            return max(named, key=lambda track: len(track.times))
        raise DataError(f"it has no values on the clock's topic {clock}")
    longest = max(track.times[-1] - track.times[0] for track in every)

    def rank(track: _Track) -> tuple[int, ...]:
        kind, waits = recording.types[track.topic], np.diff(track.times)
        is_brief = track.times[-1] - track.times[0] < longest / 2
        is_ragged = len(waits) < 2 or bool(np.percentile(waits, 90) > 3 * np.median(waits))
        is_camera, is_joints = kind.endswith("Image"), kind.endswith("JointState")
        return is_brief, not is_camera, not is_joints, is_ragged, len(waits)

    return min(every, key=rank)


def _split_at_gaps(
    tracks: Tracks, times: np.ndarray, max_gap: float | None, name: str
) -> list[np.ndarray]:
    """Returns the runs of steps between those at which a topic had long been silent."""
    step = np.median(np.diff(times)) if len(times) > 1 else 0
    is_stale = np.zeros(len(times), bool)
    for track in (track for joints in tracks.values() for track in joints.values()):
        received = np.unique(track.times)
        if len(received) < 3:  # It is latched: it holds until it is sent again.
            continue
        usual, slow = np.percentile(np.diff(received), [50, 75], method="lower")
        if max_gap is None and (usual > _SECOND or slow > 3 * usual):  # It is sent on events.
            continue
        limit = max(_SECOND, 5 * usual) if max_gap is None else max_gap * _SECOND
        waits = np.diff(received, append=max(received[-1], times[-1]))
        last = np.searchsorted(received, times, side="right") - 1
        is_overdue = times - received[last] > min(limit, 1.5 * usual)
        for gap in np.unique(last[is_overdue & (waits[last] > max(2.5 * usual, 1.5 * step))]):
            start = max(0, received[gap] - times[0]) / _SECOND
            fate = "its steps are left out" if waits[gap] > limit else "its last value is held"
            where = f"{track.topic} of {waits[gap] / _SECOND:.2f} s, at {start:.2f} s"
            if waits[gap] > limit or gap == waits.argmax():
                note(f"a gap in {where}: {fate} (see --max_gap and --topics)", name)
        is_stale |= is_overdue & (waits[last] > limit)
    pieces = np.split(np.arange(len(times)), np.flatnonzero(np.diff(is_stale)) + 1)
    return [times[piece] for piece in pieces if not is_stale[piece[0]]]


def _read_again(recording: Recording, track: _Track, indices: np.ndarray) -> Iterator[Any]:
    """Yields large values, such as frames, from a second pass over their topic."""
    repeats = np.bincount(indices).tolist()
    messages = recording.messages([track.topic])
    fields = (p for _, _, found in messages for p in found if p.key == track.field.key)
    for count, field in zip(repeats, fields, strict=False):
        yield from [field.value] * count
