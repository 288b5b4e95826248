"""The Franka recordings of Ctrl-World (Guo, Shi, Chen and Finn), as samples."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from tensor2robot._internal import fs
from tensor2robot.data.importers import read_video
from tensor2robot.errors import DataError

Arrays = dict[str, np.ndarray]

HORIZON = 4
NUM_CAMERAS = 3
NUM_DEMONSTRATIONS = 3
_PAST = 4


@dataclasses.dataclass(frozen=True)
class Episode:
    """One recording. Its samples are the steps that have `HORIZON` more after them."""

    videos: Path
    hand: np.ndarray  # [steps, 3], in centimetres.
    gripper: np.ndarray

    def frames(self, camera: int) -> np.ndarray:
        """The picture of each sample. Some videos run a frame past the states."""
        return np.array(list(read_video(self.videos / f"{camera}.mp4"))[: len(self.hand) - HORIZON])

    @property
    def move(self) -> np.ndarray:
        """The label: where the hand is after each of the next steps, from where it is now."""
        now = np.arange(len(self.hand) - HORIZON)[:, None]
        return self.hand[now + np.arange(1, HORIZON + 1)] - self.hand[now]

    @property
    def state(self) -> Arrays:
        """The features that need no camera. `velocity` ends with the latest step's."""
        now = np.arange(len(self.hand) - HORIZON)
        past = np.maximum(now[:, None] + np.arange(-_PAST, 1), 0)
        grip = self.gripper[past]
        return {
            "hand": self.hand[now],
            "velocity": np.diff(self.hand[past], axis=1),
            "gripper": np.stack([grip[:, -1], grip[:, -1] - grip[:, 0]], -1),
        }


def read_tasks(folder: Path) -> dict[str, list[Episode]]:
    """Each task's episodes."""
    tasks: dict[str, list[Episode]] = {}
    for file in sorted(folder.glob("*/annotation/*/*.json")):
        task = file.parents[2]
        states = np.array(fs.read_json(file, DataError).get("states", []), np.float32)
        if states.shape[1:] != (7,) or len(states) <= HORIZON:
            raise DataError(
                f"{file}: expected over {HORIZON} 'states' of 7 numbers, found {list(states.shape)}"
            )
        videos = task / "videos" / file.parent.name / file.stem
        tasks.setdefault(task.name, []).append(Episode(videos, 100 * states[:, :3], states[:, 6]))
    counts = {name: len(episodes) for name, episodes in tasks.items()}
    if len(counts) < 2 or min(counts.values()) <= NUM_DEMONSTRATIONS:
        raise DataError(
            f"{folder}: expected two or more tasks of over {NUM_DEMONSTRATIONS} episodes, each as "
            f"TASK/annotation/val/0000.json and TASK/videos/val/0000/0.mp4; found {counts}. Set "
            "run_franka.folder to Ctrl-World's recordings."
        )
    return tasks


def joined(samples: Iterable[Arrays]) -> Arrays:
    """Several episodes' samples, end to end."""
    samples = list(samples)
    return {key: np.concatenate([arrays[key] for arrays in samples]) for key in samples[0]}


def principal_components(
    episodes: Sequence[np.ndarray], size: int
) -> Callable[[np.ndarray], np.ndarray]:
    """The projection on the `size` directions along which rows vary most within an episode.

    Between episodes they vary mostly with the scene, which says little about the next move.
    """
    centred = np.concatenate([rows - rows.mean(0) for rows in episodes])
    directions = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :size]
    return lambda rows: rows @ directions
