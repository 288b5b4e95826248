"""Record five demonstrations, teach, and try the task beside three other ways to use them."""

import itertools
from pathlib import Path
from typing import Any

import gin

from tensor2robot._internal import fs
from tensor2robot.meta_learning import MAMLModel, TaskInputGenerator
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.meta_learning.experiments.trials import NUM_FILMED, save_gif
from tensor2robot.predictors import load_predictor
from tensor2robot.research.simulation.pick_place import PickPlaceEnv
from tensor2robot.research.simulation.things import COLORS
from tensor2robot.research.teaching import trials
from tensor2robot.teaching import teach

_NOISE, _ATTEMPTS = 0.1, 50


@gin.configurable
def run_pick_place(
    out: Path,
    seed: int,
    subset: str = "test",
    num_demos: int = 5,
    num_trials: int = 30,
    num_corpus_tasks: int = 12,
) -> runs.Metrics:
    """Every method gets the same demonstrations and the same new layouts.

    Args:
      num_corpus_tasks: How many tasks MAML meta-trains on. They have other colours.
    """
    env = PickPlaceEnv()
    seeds = (runs.derive_seed(seed, subset, 0, number) for number in range(_ATTEMPTS))
    episodes, demos = trials.demonstrate(env, seeds, num_demos, _NOISE), out / "demos"
    if not demos.exists():
        trials.record(demos, episodes, "block on mat")
    if not (out / "task").exists():
        teach(demos, out / "task", seed=seed)
    task = load_predictor(out / "task")
    chunk = task.label_specs["action"].shape[0] or 1
    predictors = {
        "success": task,
        "success_blind": teach(demos, cameras=[], verbose=False),
        "success_cloned": trials.clone(episodes, chunk, seed),
        "success_maml": _meta_train(
            out, seed, episodes[0], chunk, num_corpus_tasks
        ).adapt_to_episodes(demos),
    }
    layouts = [runs.derive_seed(seed, subset, 1, number) for number in range(num_trials)]
    fs.write_json(out / "layouts.json", {"seeds": layouts}, 1)  # For other libraries' policies.
    rollouts = {
        name: list(
            trials.try_out(env, predictor, layouts, NUM_FILMED // 2 if name == "success" else 0)
        )
        for name, predictor in predictors.items()
    }
    save_gif(out / "pick_place.gif", [{"taught": own} for own in rollouts["success"] if own.frames])
    return runs.summarize_results({k: [own.success for own in v] for k, v in rollouts.items()})


def _meta_train(out: Path, seed: int, example: trials.Episode, chunk: int, num_tasks: int) -> Any:
    corpus = out / "corpus"
    others = [name for name in COLORS if name != "red"]
    colors = list(itertools.permutations(others, 3))[::5][:num_tasks]
    for number, own in enumerate(colors):
        if not (corpus / str(number)).exists():
            seeds = (runs.derive_seed(seed, "train", number, n) for n in range(_ATTEMPTS))
            episodes = trials.demonstrate(PickPlaceEnv(own), seeds, 3, _NOISE)
            trials.record(corpus / str(number), episodes, " ".join(own))
    with gin.config_scope("maml"):
        model = MAMLModel(trials.create_model(example, chunk))
        tasks = TaskInputGenerator([str(corpus / str(number)) for number in range(len(colors))])
        return runs.learn(model, tasks, out / "maml", seed)
