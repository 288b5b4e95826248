"""Playing episodes, one-shot trials beside their baselines, and GIFs of them."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensor2robot.meta_learning.evaluation.scoring import try_adapting
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.policies.transitions import success_of
from tensor2robot.rollouts import DemonstrationPolicy, Video, run_episode

NUM_FILMED = 4


class Rollout(NamedTuple):
    """An episode's `Transition`s and, if it was filmed, the environment's renderings."""

    steps: list[Any]
    frames: list[np.ndarray]

    @property
    def success(self) -> bool:
        return any(success_of(step.debug) for step in self.steps)


def play(env: Any, policy: Any, seed: int, film: bool = False, **options: Any) -> Rollout:
    """Runs the episode that `seed` and `options` give the environment's `reset`."""
    frames: list[np.ndarray] = []
    watch = (lambda _: frames.append(env.render())) if film else None
    return Rollout(run_episode(env, policy, seed, watch=watch, options=options or None), frames)


class NoisyExpert:
    """Adds noise to the expert's action, which it notes as `label`, so that data shows recovery."""

    def __init__(self, env: Any, noise: Any, seed: int) -> None:
        self._env, self._noise, self._random = env, noise, np.random.default_rng([seed, 1])

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        label = self._env.get_demonstration()
        return label + self._noise * self._random.normal(size=label.shape), {"label": label}


class Replay:
    """Repeats an episode's actions whatever it sees, and then holds the last."""

    def __init__(self, episode: Rollout) -> None:
        actions = [step.action for step in episode.steps]
        self._actions = itertools.chain(actions, itertools.repeat(actions[-1]))

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        return next(self._actions), None


def note_results(results: dict[str, list[bool]], trial: Mapping[str, Rollout]) -> None:
    """Adds how each of one trial's episodes ended to the results of its name."""
    for name, episode in trial.items():
        results.setdefault(name, []).append(episode.success)


def run_one_shot_trials(
    env: Any,
    policy: Any,
    seed: int,
    subset: str,
    count: int,
    with_baselines: bool = True,
    other_policies: Mapping[str, Any] | None = None,
    demonstrator: Any = None,
) -> tuple[dict[str, list[bool]], list[dict[str, Rollout]]]:
    """Tests `policy` on `count` tasks, each after one demonstration in another layout.

    Returns each trial's result, beside those of the baselines in the same layout, and the filmed
    episodes. The wrong demonstration is the previous task's. `other_policies` adapt too. The
    demonstrations are made in `demonstrator`, if that is another environment.
    """
    teacher = env if demonstrator is None else demonstrator
    policies = {"success": policy} | {f"success_{k}": v for k, v in (other_policies or {}).items()}

    def demonstrate(task: int, film: bool = False) -> Rollout:
        for each in (env, teacher):
            each.reset_task(runs.derive_seed(seed, subset, task))
        key = runs.derive_seed(seed, subset, task, 1)
        return play(teacher, DemonstrationPolicy(teacher), key, film)

    results: dict[str, list[bool]] = {}
    filmed, other = [], demonstrate(count - 1)
    for task in runs.progress(count, "Testing"):
        film = task < NUM_FILMED and env.render_mode == "rgb_array"
        layout = runs.derive_seed(seed, subset, task, 2)
        demo, trials = demonstrate(task, film), {}
        for name, each in policies.items():
            trials[name] = _try_task(env, each, demo, layout, film and name == "success")
        if with_baselines:
            trials["success_wrong_demo"] = _try_task(env, policy, other, layout)
            trials["success_replay"] = play(env, Replay(demo), layout)
            trials["success_expert"] = play(env, DemonstrationPolicy(env), layout)
        note_results(results, trials)
        if trials["success"].frames:
            filmed.append({"demonstration": demo, "trial": trials["success"]})
        other = demo
    return results, filmed


def _try_task(env: Any, policy: Any, demo: Rollout, seed: int, film: bool = False) -> Rollout:
    """If adapting diverges there is no policy, and the trial fails."""
    _, has_diverged = try_adapting(policy.adapt, [demo.steps])
    return Rollout([], []) if has_diverged else play(env, policy, seed, film)


def save_gif(path: Path, scenes: Iterable[dict[str, Rollout]]) -> None:
    """Shows each scene's episodes side by side under their names. The verdict is the last one's."""
    video = Video()
    for scene in scenes:
        episodes = list(scene.values())
        for step in range(max(len(episode.frames) for episode in episodes)):
            video.watch(_join_images([e.frames[min(step, len(e.frames) - 1)] for e in episodes]))
        last = episodes[-1]
        reward = sum(step.reward for step in last.steps)
        video.end_episode("  |  ".join(scene), {"reward": reward, "success": last.success})
    path.write_bytes(video.encode() or b"")


def _join_images(images: Sequence[np.ndarray]) -> np.ndarray:
    return np.hstack([np.pad(image, [(0, 0), (2, 2), (0, 0)]) for image in images])
