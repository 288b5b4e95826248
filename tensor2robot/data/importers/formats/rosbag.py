"""ROS 1 and ROS 2 bags. Each recording is an episode, with its topics put on one clock."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensor2robot.data.importers import files
from tensor2robot.data.importers.episode import Episode
from tensor2robot.data.importers.formats._ros_messages import Part
from tensor2robot.data.importers.formats._ros_recording import Recording, group_splits, is_ros2_file
from tensor2robot.data.importers.notes import note
from tensor2robot.data.importers.selection import matches
from tensor2robot.errors import ConfigError, DataError, did_you_mean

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
) -> Iterator[Episode]:
    """ROS 1 or ROS 2 bags (.bag, sqlite3 or MCAP), each recording as one episode.

    Args:
      source: Bags, or folders of them.
      fps: Steps a second. By default there is a step for each message of one topic.
      topics: Reads only these, and waits for each to begin. Each is a topic, a namespace or a glob.
      clock: That one topic. By default a camera, or else joint states, or else the slowest.
      join_splits: Whether files that the recorder split, NAME_0, NAME_1 and so on, are one episode.
    """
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
                episode = _episode(recording, tracks, name, fps, clock, waits=bool(topics))
            except DataError as error:
                note(f"left out whole ({error})", name)
                continue
            yield episode.replace(task=paths[0].absolute().parent.name)


def _is_bag(path: Path) -> bool:
    if path.is_dir():
        metadata = path / "metadata.yaml"  # A recorder that was killed leaves it empty, or none.
        is_listed = metadata.is_file() and metadata.stat().st_size > 0
        return is_listed and any(map(is_ros2_file, path.iterdir()))
    return path.suffix.lower() in (".bag", ".db3", ".mcap")


@dataclasses.dataclass
class _Track:
    """When one stream, or one joint of it, was received, and what it held unless that is large."""

    topic: str
    part: Part
    times: list[int] = dataclasses.field(default_factory=list)
    values: list[Any] = dataclasses.field(default_factory=list)

    def latest(self, times: np.ndarray) -> np.ndarray:
        """The index of the last message that had come at each time."""
        return np.searchsorted(self.times, times, side="right") - 1

    def rate(self) -> float:
        """Messages a second, or 0 if they all came at once."""
        span = self.times[-1] - self.times[0]
        return float(f"{_SECOND * (len(self.times) - 1) / span:.3g}") if span else 0.0


Tracks = dict[str, dict[str, _Track]]  # By key, and then by joint, or "" for the whole.


def _read(recording: Recording, patterns: Sequence[str], name: str) -> Tracks:
    for pattern in patterns:
        if not any(matches(topic, pattern) for topic in recording.types):
            raise DataError(
                f"it has no topic {pattern}.{did_you_mean(pattern, recording.types)}".rstrip(".")
            )
    topics = [t for t in recording.types if any(matches(t, p) for p in patterns or ["*"])]
    for topic in [] if patterns else [t for t in topics if any(matches(t, p) for p in _ROS_OWN)]:
        note(f"no {topic.strip('/')} (ROS's own housekeeping; --topics can name it)")
        topics.remove(topic)
    tracks: Tracks = collections.defaultdict(dict)
    faults, empty, heard = {}, {}, set()
    for topic, time, parts in recording.messages(topics):
        heard.add(topic)
        for part in parts:
            key = topic.strip("/") + part.key
            if isinstance(part.value, DataError):
                faults[key] = str(part.value)
            elif part.value is None:
                empty[key] = "it is empty"
            else:
                for joint, value in part.by_joint():
                    if joint not in tracks[key]:
                        tracks[key][joint] = _Track(topic, part)
                    track = tracks[key][joint]
                    track.times.append(max([time, *track.times[-1:]]))
                    track.values.append(None if callable(value) else value)
    faults |= {topic.strip("/"): "it has no messages" for topic in topics if topic not in heard}
    for key, joints in tracks.items():
        if len({np.shape(value) for track in joints.values() for value in track.values}) > 1:
            faults[key] = "its length changes from message to message"
        elif key in empty and "" in joints:
            faults[key] = "some of its messages are empty"
    for key, reason in ({k: v for k, v in empty.items() if k not in tracks} | faults).items():
        note(f"no {key} ({reason})", name)
    return {key: tracks[key] for key in sorted(tracks) if key not in faults}


def _episode(
    recording: Recording,
    tracks: Tracks,
    name: str,
    fps: float | None,
    clock: str | None,
    waits: bool,
) -> Episode:
    if not tracks:
        raise DataError("no topic holds values that can be read")
    lead = _lead(recording, tracks, clock)
    patience = max(_SECOND, (lead.times[-1] - lead.times[0]) // 10)
    begins = {key: max(t.times[0] for t in joints.values()) for key, joints in tracks.items()}
    for key in [] if waits else [k for k in tracks if begins[k] > lead.times[0] + patience]:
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
    _note_gaps([track for joints in tracks.values() for track in joints.values()], times, name)

    steps: dict[str, Any] = {}
    columns = {}
    for key, joints in tracks.items():
        names = sorted(joints, key=files.natural_order)
        first = joints[names[0]]
        if callable(first.part.value):
            steps[key] = _read_again(recording, first, first.latest(times))
            continue
        values = [np.array(joints[n].values)[joints[n].latest(times)] for n in names]
        steps[key] = np.stack(values, axis=-1) if first.part.is_by_name else values[0]
        if first.part.columns:
            columns[key] = names if first.part.is_by_name else first.part.columns
    steps.setdefault("timestamp", (times - start) / _SECOND)
    rates = {key: min(track.rate() for track in joints.values()) for key, joints in tracks.items()}
    return Episode(steps, name=name, fps=fps or None, columns=columns, rates=rates)


def _lead(recording: Recording, tracks: Tracks, clock: str | None) -> _Track:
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


def _note_gaps(tracks: Sequence[_Track], times: np.ndarray, name: str) -> None:
    """Notes each topic whose last value had to stand in for messages that did not come."""
    step = np.median(np.diff(times)) if len(times) > 1 else 0
    worst: dict[str, tuple[int, int]] = {}
    for track in (track for track in tracks if len(set(track.times)) > 2):
        received = np.unique(track.times)
        edges = np.append(received, max(received[-1], times[-1]))
        waits = np.diff(edges) * (edges[1:] > times[0])
        if waits.max() > max(2.5 * np.median(np.diff(received)), 1.5 * step):
            gap = int(waits.max()), int(edges[waits.argmax()] - times[0])
            worst[track.topic] = max(gap, worst.get(track.topic, gap))
    for topic, (length, start) in worst.items():
        note(
            f"a gap in {topic} of {length / _SECOND:.2f} s, at {max(0, start) / _SECOND:.2f} s, "
            "through which its last value is held",
            name,
        )


def _read_again(recording: Recording, track: _Track, indices: np.ndarray) -> Iterator[Any]:
    """Yields large values, such as frames, from a second pass over their topic."""
    repeats = np.bincount(indices).tolist()
    messages = recording.messages([track.topic])
    parts = (p for _, _, found in messages for p in found if p.key == track.part.key)
    for count, part in zip(repeats, parts, strict=False):
        yield from [part.value] * count
