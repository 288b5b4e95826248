"""`t2r.teach` on new task types, from five camera demonstrations each and no corpus."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from tensor2robot._internal import fs
from tensor2robot.errors import DataError, check_choice
from tensor2robot.meta_learning import KernelLearner, TaskInputGenerator, TaskModel
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.meta_learning.experiments.trials import Rollout, save_gif
from tensor2robot.research.metaworld.cameras import CAMERAS, CHANGES, CameraEnv
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.teaching import trials
from tensor2robot.specs import Description, Part
from tensor2robot.teaching import fit_color_parts, teach

_ATTEMPTS, _BASE_CHUNK = 100, 4
_TARGETS = Description(
    parts={"action": [Part(3, control="target", observation="hand"), Part(1, control="target")]}
)
_NOVELTY_ALARM = 0.42  # The least limit that costs 3 points on the validation types.
# How each variant's task differs from the main one. The others are tried with that.
_TEACHING: dict[str, dict[str, Any]] = {
    "blind": {"cameras": ()},
    **{camera: {"cameras": (camera,)} for camera in CAMERAS},
    "absolute": {"action": "target"},
    **{f"{count}_demos": {"count": count} for count in (1, 2, 10, 25)},
}
_OTHERS = (*CHANGES, "wrong_demos", "cloned", "with_base")
METRICS = ("success", *(f"success_{variant}" for variant in (*_TEACHING, *_OTHERS)))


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
      task_types: In place of the five of `subset`. With "all", the 50, and `success_all`.
      metrics: Which of `METRICS` to measure. Each is kept in `out`, and is not measured again.
      num_draws: How many sets of demonstrations each type gets.
      horizon: The most steps in a demonstration or a trial.
    """
    suffix = "_all" if task_types == "all" else ""
    types = (
        scene.list_task_types() if suffix else task_types or scene.split_task_types(subset, None)[1]
    )
    variants = {m: check_choice("metrics", m, METRICS).removeprefix("success_") for m in metrics}
    base = functools.cache(lambda: _meta_train(out / "base", seed, subset, horizon))
    found: dict[str, list[list[dict[str, bool]]]] = {}
    for number in runs.progress(num_draws * len(types), "Teaching"):
        count, row = divmod(number, len(types))
        draw, other = (
            Draw(own, horizon, seed, subset, count, num_demos)
            for own in (types[row], types[row - 1])
        )
        for metric, variant in variants.items():
            path = out / "trials" / f"{metric}-{types[row]}-{count}.json"
            if not path.exists():
                gif = (
                    out / f"{types[row]}.gif"
                    if metric == "success" and not (count or suffix)
                    else None
                )
                fs.write_json(path, _measure(variant, draw, other, base, trials_per_draw, gif), 1)
            found.setdefault(metric + suffix, []).append(fs.read_json(path, DataError, 1)["trials"])
            if metric == "success":
                found.setdefault(f"success/{types[row]}", []).append(found[metric + suffix][-1])
        for own in (draw, other):
            own.close()
    # Trials that share demonstrations are not independent, so a draw counts once.
    results = {k: [np.mean([t["success"] for t in own]) for own in v] for k, v in found.items()}
    return runs.summarize_results(results | score_alarms(found.get("success" + suffix, [])))


class Draw:
    """One set of a type's demonstrations, and what is made of them, as it is needed."""

    def __init__(
        self, task_type: str, horizon: int, seed: int, subset: str, number: int, num_demos: int
    ) -> None:
        self.seed, self.num_demos, self._kind = seed, num_demos, (task_type, horizon)
        self._key = seed, subset, number, scene.list_task_types().index(task_type)
        self._episodes: list[trials.Episode] = []
        self._unused = iter(self.list_seeds(0, 10 * _ATTEMPTS))
        self.teach = functools.cache(self._teach)

    @functools.cached_property
    def env(self) -> CameraEnv:
        return CameraEnv(*self._kind)

    def close(self) -> None:
        if "env" in vars(self):
            self.env.close()
        self.teach.cache_clear()

    def list_seeds(self, purpose: int, count: int) -> list[int]:
        """Each type has layouts of its own: 0 for demonstrations, 1 for trials."""
        return [runs.derive_seed(*self._key, purpose, trial) for trial in range(count)]

    def demonstrate(self, count: int | None = None, action: str = "action") -> list[trials.Episode]:
        count = count or self.num_demos
        if (more := count - len(self._episodes)) > 0:
            seeds = itertools.islice(self._unused, _ATTEMPTS)
            self._episodes += trials.demonstrate(self.set_scene(), seeds, more, scene.NOISE)
        return trials.pick_action(self._episodes[:count], action)

    def set_scene(
        self, cameras: Sequence[str] = tuple(CAMERAS), frame_skip: int = 1, variant: str = ""
    ) -> CameraEnv:
        self.env.cameras, self.env.frame_skip = list(cameras), frame_skip
        self.env.change = variant if variant in CHANGES else None
        self.env.takes_targets = variant == "absolute"
        return self.env

    def try_out(
        self, task: Any, seeds: Sequence[int], variant: str = "", **settings: Any
    ) -> list[Rollout]:
        cameras = [camera for camera in CAMERAS if camera in task.feature_specs]
        env = self.set_scene(cameras, task.episode_window.chunk, variant)
        return list(trials.try_out(env, task, seeds, **settings))

    def _teach(
        self, cameras: Sequence[str] | None = None, action: str = "action", count: int | None = None
    ) -> Any:
        return teach(
            self.demonstrate(count, action),
            cameras=cameras,
            description=trials.HAND_AND_GRIP if action == "action" else _TARGETS,
            seed=self.seed,
            verbose=False,
        )


def _measure(
    variant: str, draw: Draw, other: Draw, base: Callable[[], str], count: int, gif: Path | None
) -> dict[str, Any]:
    if variant == "cloned":
        task = trials.clone(draw.demonstrate(), draw.teach().episode_window.chunk, draw.seed)
    elif variant == "with_base":
        task = teach(draw.demonstrate(), base=base(), verbose=False)
    else:
        task = (other if variant == "wrong_demos" else draw).teach(**_TEACHING.get(variant, {}))
    seeds = draw.list_seeds(1, count)
    rollouts = draw.try_out(task, seeds, variant, num_filmed=int(bool(gif)))
    if gif:
        save_gif(gif, [{gif.stem: rollouts[0]}])
    found = [{"success": rollout.success} for rollout in rollouts]
    if variant in ("success", *CHANGES):
        longest = max(demonstration.num_steps for demonstration in task.demonstrations)
        for notes, rollout, seed in zip(found, rollouts, seeds, strict=True):
            unsure = [step.debug["is_unsure"] for step in rollout.steps]
            free = (
                draw.try_out(task, [seed], variant, max_novelty=math.inf)[0]
                if any(unsure)
                else rollout
            )
            novel = [step.debug["novelty"] > _NOVELTY_ALARM for step in free.steps]
            notes |= {"unguarded": free.success, "policy": any(unsure[:longest])}
            notes |= {"novelty": any(novel[:longest]), "clock": len(free.steps) > longest}
    return {"trials": found}


def score_alarms(draws: Sequence[Sequence[dict[str, bool]]]) -> dict[str, list[Any]]:
    """How well each alarm tells the trials that fail with no guard, as one value for each draw.

    The mean of an `alarm_accuracy` is the balanced accuracy of all the trials together.
    """
    succeeds = np.array([[trial["unguarded"] for trial in own] for own in draws])
    scores = {"success_unguarded": list(succeeds.mean(1))} if draws else {}
    if draws and 0 < (share := succeeds.mean()) < 1:
        for name in ("policy", "novelty", "clock"):
            alarms = np.array([[trial[name] for trial in own] for own in draws])
            right = (alarms != succeeds) / np.where(succeeds, 2 * share, 2 * (1 - share))
            scores[f"alarm_accuracy/{name}"] = list(right.mean(1))
            scores[f"false_alarms/{name}"] = list((alarms & succeeds).mean(1))
    return scores


@gin.configurable("metaworld_base")
def _meta_train(
    folder: Path,
    seed: int,
    subset: str,
    horizon: int,
    task_types: Sequence[str] | None = None,
    num_demos: int = 4,
) -> str:
    """Meta-trains through teaching's own encoder and learner, on the other types' wrist camera."""
    corpus = folder / "corpus"
    for task_type in scene.split_task_types(subset, task_types)[0]:
        draw = Draw(task_type, horizon, seed, "train", 0, num_demos)
        env, seeds = draw.set_scene(["wrist"]), draw.list_seeds(0, _ATTEMPTS)
        episodes = trials.pick_action(trials.demonstrate(env, seeds, num_demos, scene.NOISE))
        if not (corpus / task_type).exists():
            trials.record(corpus / task_type, episodes, task_type)
        draw.close()
    with gin.config_scope("base"):
        folders = [str(own) for own in sorted(corpus.iterdir())]
        start = functools.partial(fit_color_parts, episodes=folders)
        network = trials.create_model(episodes[0], _BASE_CHUNK)
        model = TaskModel(network, KernelLearner(), init_from_checkpoint_fn=start)
        tasks = TaskInputGenerator(folders)
        return str(runs.learn(model, tasks, folder, seed).model_path)
