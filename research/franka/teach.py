"""What `t2r.teach` makes of a real Franka's videos: where it will grasp, and when it is unsure."""

import collections
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from tensor2robot.errors import check_choice
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.policies import RegressionPolicy
from tensor2robot.research.franka.experiment import NUM_CAMERAS, Arrays, Episode, read_tasks
from tensor2robot.specs.description import Camera
from tensor2robot.teaching import teach
from tensor2robot.teaching.streams import SIDE

CAMERAS = [f"camera_{number}" for number in range(NUM_CAMERAS)]
_FPS, _CLOSED, _FIRST_STEPS = 5, 0.1, 5
_MEANING = {"fps": _FPS, "parts": {"action": [{"size": 3, "control": "change"}]}}
_CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "black": lambda frames: 0 * frames,
    "covered": lambda frames: frames // 32 + np.array([70, 45, 40]),
    "turned": lambda frames: frames[:, ::-1, ::-1],
    "red_for_blue": lambda frames: frames[..., ::-1],
    "dim": lambda frames: 0.75 * frames,
    "tinted": lambda frames: np.minimum(frames * [1.15, 1, 0.85], 255),
}


@gin.configurable
def run_franka_teach(
    out: Path,
    seed: int,
    folder: str | None = None,
    grasp_task: str = "pickplace",
    watched_tasks: Sequence[str] = ("pickplace", "towel_fold"),
    num_demos: int = 5,
) -> runs.Metrics:
    """Predicts where `grasp_task` grasps, and shows faults to tasks taught from `watched_tasks`.

    Args:
      folder: As for `run_franka`.
    """
    default = Path(os.environ.get("T2R_SAMPLES", ""), "franka_cameras")
    tasks = read_tasks(Path(folder or default).expanduser())
    read = functools.cache(
        lambda name: [_read_steps(own) for own in tasks[check_choice("task", name, tasks)]]
    )
    results: dict[str, list[Any]] = collections.defaultdict(list)
    for metric, value in _predict_grasps(read(grasp_task), seed):
        results[metric].append(value)
    for name in watched_tasks:
        task = teach(read(name)[:num_demos], out / name, description=_MEANING, seed=seed)
        for metric, value in _show_faults(task, read(name)[num_demos:]):
            results[metric].append(value)
        own, others = (
            [task.predict(episode)["novelty"].mean() for episode in episodes]
            for episodes in (
                read(name)[num_demos:],
                [e for k in tasks if k != name for e in read(k)],
            )
        )
        results["other_task_auroc"] += [np.mean(np.greater(others, mean)) for mean in own]
    return runs.summarize_results(results)


def _read_steps(episode: Episode) -> Arrays:
    steps = {"hand": episode.state["hand"], "gripper": episode.state["gripper"][:, :1]}
    for number, key in enumerate(CAMERAS):
        frames = episode.frames(number)
        steps[key] = Camera(frames.shape[1:3]).prepare(frames, (SIDE, SIDE))
    return steps | {"action": episode.move[:, 0]}


def _predict_grasps(episodes: Sequence[Arrays], seed: int) -> Iterator[tuple[str, float]]:
    """Teaches the way to where the hand closes from all but one episode, and asks at its start."""
    approaches, places = [], []
    for episode in episodes:
        end = int(np.argmax(episode["gripper"] > _CLOSED)) + 1
        places.append(episode["hand"][end - 1])
        steps = {key: episode[key][:end] for key in (*CAMERAS, "hand")}
        approaches.append(steps | {"action": places[-1] - steps["hand"]})
    for number in runs.progress(len(episodes), "Leaving out"):
        own, others = approaches[number], approaches[:number] + approaches[number + 1 :]
        first = {key: steps[0] for key, steps in own.items()}
        guesses = {"grasp_error_mean": np.delete(places, number, 0).mean(0)}
        for metric, cameras in {"grasp_error": CAMERAS, "grasp_error_blind": []}.items():
            task = teach(others, cameras=cameras, seed=seed, verbose=False)
            guesses[metric] = first["hand"] + task.predict(first)["action"][0]
        yield from ((k, float(np.linalg.norm(v - places[number]))) for k, v in guesses.items())


def _show_faults(task: Any, episodes: Sequence[Arrays]) -> Iterator[tuple[str, bool]]:
    """Whether the default policy is soon unsure, when each camera in turn is changed."""
    policy = RegressionPolicy(task)

    def is_unsure(steps: Mapping[str, np.ndarray], count: int) -> bool:
        policy.reset()
        for step in range(min(count, len(steps["hand"]))):
            policy.SelectAction({key: values[step] for key, values in steps.items()})
            if policy.status == "unsure":
                return True
        return False

    for episode in episodes:
        yield "unsure/unchanged", is_unsure(episode, _FIRST_STEPS)
        yield "unsure_at_any_step/unchanged", is_unsure(episode, len(episode["hand"]))
        # Each recording begins at rest, and a frozen camera can show only once the hand moves.
        moving = int(np.argmax(np.linalg.norm(episode["hand"] - episode["hand"][0], axis=1) > 1))
        for key, other in zip(CAMERAS, np.roll(CAMERAS, 1), strict=True):
            for name, change in _CHANGES.items():
                changed = episode | {key: change(episode[key]).astype(np.uint8)}
                yield f"unsure/{name}", is_unsure(changed, _FIRST_STEPS)
            swapped = episode | {key: episode[other], other: episode[key]}
            yield "unsure/swapped", is_unsure(swapped, _FIRST_STEPS)
            frozen = episode | {key: np.broadcast_to(episode[key][0], episode[key].shape)}
            yield "unsure/frozen", is_unsure(frozen, moving + _FPS)
