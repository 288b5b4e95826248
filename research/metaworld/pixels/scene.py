"""What a policy knows when it has a camera in place of the objects' positions."""

from typing import Any

import gymnasium
import mujoco
import numpy as np

from tensor2robot.research.metaworld.environment import CENTRE
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.pixels import camera
from tensor2robot.research.metaworld.pixels.eyes import Eyes, Tracker
from tensor2robot.research.simulation.environment import box

PERIOD = 4  # Steps from one picture to the next. Rendering costs as much as 15 steps.
STATE_SIZE = 30

_UNSEEN = np.tile(camera.project(CENTRE), (2, 1))
_PIXELS = 16  # About a decimetre, at the table's centre.


def encode_state(hand: np.ndarray, grip: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """What every policy sees.

    Args:
      hand: [..., 3], in metres from the table's centre.
      grip: [..., 1], how far the hand is open.
      pixels: [..., 2, 2], where the encoder found the object and the goal.

    Returns:
      Those, and the ways between them: in the picture, and on the table. One camera gives no
      depth, so the latter are right only for what rests there.
    """
    thing, goal = np.moveaxis(pixels - _UNSEEN, -2, 0) / _PIXELS
    own = (camera.project(hand + CENTRE) - _UNSEEN[0]) / _PIXELS
    seen = np.concatenate([thing - own, goal - own, goal - thing], -1)
    below = 10 * (camera.on_table(pixels) - CENTRE - hand[..., None, :])[..., :2]
    ways = np.concatenate([seen, below[..., 0, :], below[..., 1, :], 10 * hand[..., 2:] + 0.3], -1)
    places = [5 * hand, 4 * (grip - 0.6), thing / 2, goal / 2]
    return np.concatenate([*places, ways, np.tanh(3 * ways)], -1).astype(np.float32)


def decode_state(state: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inverse of `encode_state`, for [samples, size] states."""
    pixels = 2 * _PIXELS * state[:, 4:8].reshape(-1, 2, 2) + _UNSEEN
    return state[:, :3] / 5, state[:, 3:4] / 4 + 0.6, pixels


def true_pixels(states: np.ndarray) -> np.ndarray:
    """Where the object and the goal are in each picture of an episode, from its full states."""
    return camera.project(scene.decode_state(states[::PERIOD])[0][:, [1, 3]] + CENTRE)


def own_view(episode: scene.Episode, frames: np.ndarray) -> tuple[np.ndarray, ...]:
    """What `Eyes.adapt` may know of a `FilmedEnv`'s episode: the hand, and the pictures."""
    points, grip, _ = scene.decode_state(episode.states[::PERIOD])
    return points[:, 0] + CENTRE, grip[:, 0], frames


def as_seen(episode: scene.Episode, frames: np.ndarray, eyes: Eyes | None) -> scene.Episode:
    """A `FilmedEnv`'s episode, as a `SeeingEnv` with those eyes would have observed it."""
    points, grip, _ = scene.decode_state(episode.states)
    pixels = list(map(Tracker().see, eyes(frames))) if eyes else [_UNSEEN] * len(frames)
    held = np.repeat(pixels, PERIOD, 0)[: len(points)]
    return episode._replace(states=encode_state(points[:, 0], grip, held))


class FilmedEnv(scene.FewShotEnv):
    """Observes the full state, and keeps each picture of the present episode in `frames`."""

    def __init__(self, task_type: str, horizon: int = scene.HORIZON) -> None:
        super().__init__(task_type, horizon)
        self._camera = camera.Camera(self._env.model)

    def _observe(self) -> dict[str, np.ndarray]:
        if not self._steps:  # A reset moves the fixtures and marks without placing their shapes.
            mujoco.mj_kinematics(self._env.model, self._env.data)
            for mark in self._env._target_site_config:
                self._env._set_pos_site(*mark)
            self.frames = []
        if not self._steps % PERIOD:
            self.frames.append(self._camera.render(self._env.data))
        return super()._observe()


class SeeingEnv(FilmedEnv):
    """Observes the hand's own state, and what `eyes` find in the latest picture."""

    def __init__(self, task_type: str, horizon: int = scene.HORIZON, *, eyes: Eyes) -> None:
        super().__init__(task_type, horizon)
        self.observation_space = gymnasium.spaces.Dict(state=box(STATE_SIZE, np.inf))
        self._eyes, self._tracker, self._pixels = eyes, Tracker(), _UNSEEN

    def _observe(self) -> dict[str, np.ndarray]:
        points, grip, _ = scene.decode_state(super()._observe()["state"][None])
        if not self._steps % PERIOD:
            self._tracker = self._tracker if self._steps else Tracker()
            self._pixels = self._tracker.see(self._eyes(self.frames[-1][None])[0])
        return {"state": encode_state(points[0, 0], grip[0], self._pixels)}

    def render(self) -> Any:
        """The latest picture, with a white cross on the object and a white square on the goal."""
        picture = self.frames[-1].copy()
        places = np.moveaxis(np.indices(picture.shape[:2])[::-1], 0, -1)
        thing, goal = (np.abs(places - point) for point in self._pixels.round())
        picture[(thing.min(-1) == 0) & (thing.max(-1) < 4) | (goal.max(-1) == 3)] = 255
        return picture


class BlindEnv(scene.FewShotEnv):
    """Observes the hand's own state, in the form that `SeeingEnv` has."""

    def __init__(self, task_type: str, horizon: int = scene.HORIZON) -> None:
        super().__init__(task_type, horizon)
        self.observation_space = gymnasium.spaces.Dict(state=box(STATE_SIZE, np.inf))

    def _observe(self) -> dict[str, np.ndarray]:
        return {"state": encode_state(self._state[:3] - CENTRE, self._state[3:4], _UNSEEN)}
