"""Clone an expert on some instructions, then follow others that combine their parts anew."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gin
import numpy as np

from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.policies import RegressionPolicy
from tensor2robot.research import experiment, trials
from tensor2robot.research.bcz.environment import SKILLS, InstructionEnv, Task, tasks_of
from tensor2robot.research.bcz.language import SentenceEncoder
from tensor2robot.research.bcz.model import BCZModel, ConditionMode
from tensor2robot.rollouts import DemonstrationPolicy

Encoder = Callable[[str], np.ndarray]


@gin.configurable
def run_bcz(
    out: Path,
    seed: int,
    encoder_cls: Callable[[], Encoder] = SentenceEncoder,
    num_episodes: int = 3000,
    noise: float = 0.008,
    num_trials: int = 200,
    subset: str = "test",
) -> experiment.Metrics:
    """Clones the expert on some instructions, and follows others on the shapes of `subset`.

    Args:
      out: The run's folder. What it holds already is not made again.
      seed: Fixes the data, the training and the trials.
      encoder_cls: Makes a function from a sentence to its embedding.
      num_episodes: To train on.
      noise: On the expert's path, in metres.
      num_trials: For each success rate.
      subset: "test", or "validation" to tune settings.

    Returns:
      Success rates on the tasks of `subset`, and as `success_seen` on the training tasks. A wrong
        instruction is any of the other 11 that the scene allows.
    """
    encode = functools.cache(encoder_cls())
    model = BCZModel(cond_modality=ConditionMode.LANGUAGE_EMBEDDING, task_size=len(encode("size")))
    records = _collect(out / "demonstrations", model, encode, seed, num_episodes, noise)
    predictor = experiment.learn(model, DefaultRecordInputGenerator(records), out, seed)
    env = InstructionEnv(subset)

    def follow(task: Task, key: int, film: bool = False) -> tuple[str, trials.Played]:
        sentence = _sentence(task, key)
        pack = functools.partial(_features, encode(sentence))
        return sentence, trials.play(env, RegressionPolicy(predictor, pack_fn=pack), key, film)

    results: dict[str, list[bool]] = {}
    filmed, unseen, seen = [], tasks_of(subset), tasks_of("train")
    for trial in experiment.progress(num_trials, "Testing"):
        key, film = experiment.seed_of(seed, subset, trial), trial < 2 * trials.NUM_FILMED
        env.task = unseen[trial % len(unseen)]
        sentence, episode = follow(env.task, key, film)
        filmed += [{sentence: episode}] * film
        others = [Task(s, c) for s in SKILLS for c in env.colors if (s, c) != env.task]
        wrong = others[np.random.default_rng([key, 3]).integers(len(others))]
        played = {
            "success": episode,
            "success_wrong_instruction": follow(wrong, key)[1],
            "success_expert": trials.play(env, DemonstrationPolicy(env), key),
        }
        env.task = seen[trial % len(seen)]
        played["success_seen"] = follow(env.task, key)[1]
        trials.note_results(results, played)
    trials.save_gif(out / "bcz.gif", filmed)
    return experiment.summarized(results)


def _sentence(task: Task, key: int) -> str:
    return str(np.random.default_rng([key, 2]).choice(task.sentences()))


def _features(embedding: np.ndarray, observation: dict[str, Any], *_: Any) -> dict[str, Any]:
    return {
        "image": observation["image"],
        "present/xyz": observation["xyz"],
        "present/target_close": observation["sensed_close"],
        "sentence_embedding": embedding,
    }


def _collect(
    folder: Path, model: BCZModel, encode: Encoder, seed: int, count: int, noise: float
) -> Path:
    env, specs = InstructionEnv("train"), experiment.record_specs(model.preprocessor)
    horizon = specs["future/xyz_residual"].shape[0]

    def steps(number: int) -> Iterator[dict[str, Any]]:
        key = experiment.seed_of(seed, "train", number)
        env.reset_task(experiment.seed_of(seed, "train", number, 1))
        expert = trials.NoisyExpert(env, np.array([noise, noise, noise / 2, 0.25]), key)
        episode, embedding = trials.play(env, expert, key), encode(_sentence(env.task, key))
        labels = np.array([step.debug["label"] for step in episode.steps])
        for now, step in enumerate(episode.steps):
            times = now + np.arange(horizon)
            future = labels[np.minimum(times, len(labels) - 1)]
            yield _features(embedding, step.obs) | {
                "future/xyz_residual": future[:, :3] - step.obs["xyz"],
                "future/target_close": future[:, 3:],
                "future/stop_token": (times[:, None] >= len(labels)).astype(np.float32),
            }

    return experiment.collect(folder, specs, count, steps)
