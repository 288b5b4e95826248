"""`t2r.teach` on new task types, from five camera demonstrations each and no corpus."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gin

from tensor2robot.errors import check_choice
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.meta_learning.experiments.trials import save_gif
from tensor2robot.research.metaworld.cameras import CAMERAS, CHANGES, CameraEnv
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.teaching import trials
from tensor2robot.teaching import teach

_ATTEMPTS = 20
# The cameras of each metric that is taught anew.
_VIEWS = {"success": list(CAMERAS), "success_blind": [], **{f"success_{c}": [c] for c in CAMERAS}}
METRICS = (*_VIEWS, *(f"success_{c}" for c in CHANGES), "success_wrong_demos", "success_cloned")


@gin.configurable
def run_metaworld_teach(
    out: Path,
    seed: int,
    subset: str = "test",
    task_types: Sequence[str] | None = None,
    metrics: Sequence[str] = METRICS,
    num_demos: int = 5,
    num_draws: int = 5,
    trials_per_draw: int = 10,
    horizon: int = 250,
) -> runs.Metrics:
    """Teaches each type from each draw of demonstrations, and tries it in new layouts.

    Args:
      task_types: In place of the five of `subset`.
      metrics: Which of `METRICS` to measure. Each is kept in `out`, and is not measured again.
      num_draws: How many sets of demonstrations each type gets.
      horizon: The most steps in a demonstration or a trial.
    """
    task_types = task_types or scene.split_task_types(subset, None)[1]
    envs = {task_type: CameraEnv(task_type, horizon) for task_type in task_types}
    results: dict[str, list[float]] = {check_choice("metrics", m, METRICS): [] for m in metrics}
    for draw in runs.progress(num_draws, "Teaching"):
        taught = _Draw(
            envs, functools.partial(runs.derive_seed, seed, subset, draw), num_demos, seed
        )
        for task_type in task_types:
            for metric in metrics:
                path = out / "trials" / f"{metric}-{task_type}-{draw}.json"
                if not path.exists():
                    is_filmed = metric == "success" and not draw
                    rollouts = taught.try_out(metric, task_type, trials_per_draw, is_filmed)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(json.dumps([rollout.success for rollout in rollouts]))
                    if is_filmed:
                        save_gif(out / f"{task_type}.gif", [{task_type: rollouts[0]}])
                successes = json.loads(path.read_text())
                # Trials that share demonstrations are not independent, so a draw counts once.
                results[metric].append(sum(successes) / len(successes))
                if metric == "success":
                    results.setdefault(f"success/{task_type}", []).append(results[metric][-1])
    return runs.summarize_results(results)


class _Draw:
    """One set of demonstrations for each type, and what is made of them, as it is needed."""

    def __init__(
        self, envs: dict[str, CameraEnv], derive_seed: Callable[..., int], num_demos: int, seed: int
    ) -> None:
        self._envs, self._derive_seed, self._num_demos, self._seed = (
            envs,
            derive_seed,
            num_demos,
            seed,
        )
        self._episodes: dict[str, list[trials.Episode]] = {}
        self._tasks: dict[tuple[str, str], Any] = {}

    def try_out(self, metric: str, task_type: str, count: int, is_filmed: bool) -> list[Any]:
        source, types = task_type, list(self._envs)
        if metric == "success_wrong_demos":
            source = types[types.index(task_type) - 1]
        view = metric if metric in _VIEWS else "success"
        predictor = self._teach(view, source)
        chunk = predictor.episode_window.chunk
        if metric == "success_cloned":
            predictor = trials.clone(self._demonstrate(source), chunk, self._seed)
        env, change = self._envs[task_type], metric.removeprefix("success_")
        env.cameras, env.frame_skip = _VIEWS[view], chunk
        env.change = change if change in CHANGES else None
        return list(
            trials.try_out(env, predictor, self._list_seeds(task_type, 1, count), is_filmed)
        )

    def _teach(self, view: str, task_type: str) -> Any:
        if (view, task_type) not in self._tasks:
            self._tasks[view, task_type] = teach(
                self._demonstrate(task_type),
                cameras=_VIEWS[view],
                description=trials.HAND_AND_GRIP,
                seed=self._seed,
                verbose=False,
            )
        return self._tasks[view, task_type]

    def _demonstrate(self, task_type: str) -> list[trials.Episode]:
        if task_type not in self._episodes:
            env = self._envs[task_type]
            env.cameras, env.frame_skip, env.change = list(CAMERAS), 1, None
            seeds = self._list_seeds(task_type, 0, _ATTEMPTS * self._num_demos)
            self._episodes[task_type] = trials.demonstrate(env, seeds, self._num_demos, scene.NOISE)
        return self._episodes[task_type]

    def _list_seeds(self, task_type: str, purpose: int, count: int) -> list[int]:
        """Each type has layouts of its own."""
        number = scene.list_task_types().index(task_type)
        return [self._derive_seed(number, purpose, trial) for trial in range(count)]
