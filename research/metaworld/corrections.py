"""What a correction is worth: three ways to spend an expert's steps on a taught task."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from tensor2robot._internal import fs
from tensor2robot.errors import DataError
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.meta_learning.experiments.trials import NoisyExpert, play
from tensor2robot.policies import CorrectablePolicy
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.teach import Draw

_WAYS = {
    "unsure": "Corrections where it is unsure",
    "random": "Corrections at random moments",
    "whole": "Whole demonstrations",
}
_MOST_EPISODES = 40


@gin.configurable
def run_metaworld_corrections(
    out: Path,
    seed: int,
    subset: str = "test",
    task_types: Sequence[str] | None = None,
    num_draws: int = 2,
    trials_per_draw: int = 10,
    corrections: Sequence[int] = (5, 10),
    demonstrations: Sequence[int] = (2, 4, 10),
    correction_steps: int = 40,
    num_demos: int = 5,
    horizon: int = 250,
) -> runs.Metrics:
    """Adds to each of `metaworld_teach`'s tasks, and tries it with no help in the same new layouts.

    Args:
      corrections: After how many corrections to try it.
      demonstrations: And after how many more whole demonstrations.
      correction_steps: How long the expert drives each time, unless the task ends sooner.
    """
    results: dict[str, list[float]] = {}
    types = task_types or scene.split_task_types(subset, None)[1]
    for number in runs.progress(num_draws * len(types), "Correcting"):
        count, row = divmod(number, len(types))
        path = out / "trials" / f"{types[row]}-{count}.json"
        if not path.exists():
            draw = Draw(types[row], horizon, seed, subset, count, num_demos)
            tasks = {"taught": draw.teach()}
            for more in demonstrations:
                episodes = draw.demonstrate(num_demos + more)[num_demos:]
                tasks[f"whole/{more}"] = draw.teach().add_episodes(episodes)
            for way in ("unsure", "random"):
                corrected = _correct(draw, way, max(corrections), correction_steps)
                tasks |= {f"{way}/{n}": corrected[min(n, len(corrected) - 1)] for n in corrections}
            fs.write_json(path, {"scores": _score(draw, tasks, trials_per_draw)}, 1)
            draw.close()
        for metric, value in fs.read_json(path, DataError, 1)["scores"].items():
            results.setdefault(metric, []).append(value)
    metrics = runs.summarize_results(results)
    _draw(metrics, out / "metaworld_corrections.png")
    return metrics


def _correct(draw: Draw, way: str, count: int, num_steps: int) -> list[Any]:
    """The task, and then the task after each correction. An episode has at most one."""
    env, tasks = draw.set_scene(), [draw.teach()]
    usual = np.median([demonstration.num_steps for demonstration in tasks[0].demonstrations])
    for seed in draw.list_seeds(2, _MOST_EPISODES):
        moment = np.random.default_rng(seed).integers(usual) if way == "random" else None
        person = _create_person(NoisyExpert(env, scene.NOISE, seed), moment, num_steps)
        policy = _OneCorrection(tasks[-1], person)
        play(env, policy, seed)
        policy.reset()
        if policy.predictor is not tasks[-1]:
            tasks.append(policy.predictor)
        if len(tasks) > count:
            break
    return tasks


class _OneCorrection(CorrectablePolicy):
    """Ends the episode once it has learned."""

    def sample_action(self, obs: Any, explore_prob: float | None = None) -> tuple[Any, Any]:
        before, action = self.predictor, self.SelectAction(obs)
        return action if self.predictor is before else None, None


def _create_person(expert: NoisyExpert, moment: Any, num_steps: int) -> Callable[[Any, bool], Any]:
    """Takes over at `moment`, or if that is None, when the policy is unsure."""
    step, start = -1, moment

    def person(observation: Any, is_unsure: bool) -> Any:
        nonlocal step, start
        step += 1
        if start is None and is_unsure:
            start = step
        if start is None or not start <= step < start + num_steps:
            return None
        return np.clip(expert.sample_action(observation)[0], -1, 1)

    return person


def _score(draw: Draw, tasks: dict[str, Any], count: int) -> dict[str, float]:
    scores = {}
    for name, task in tasks.items():
        rollouts = draw.try_out(task, draw.list_seeds(1, count))
        scores[f"success/{name}"] = float(np.mean([rollout.success for rollout in rollouts]))
        added = task.demonstrations[draw.num_demos :]
        scores[f"expert_steps/{name}"] = sum(demonstration.num_steps for demonstration in added)
    return scores


def _draw(metrics: runs.Metrics, path: Path) -> None:
    figure = runs.create_figure(6, 3.6)
    axes = figure.subplots()
    for way, label in _WAYS.items():
        names = ["taught", *(k.removeprefix("success/") for k in metrics if f"success/{way}/" in k)]
        steps = [metrics[f"expert_steps/{name}"]["mean"] for name in names]
        means, errors = (
            [100 * (metrics[f"success/{name}"][key] or 0) for name in names]
            for key in ("mean", "ci95")
        )
        axes.errorbar(steps, means, errors, marker="o", capsize=3, label=label)
    axes.set(ylim=(0, 100), xlabel="The expert's steps after teaching", ylabel="Success (%)")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)
