"""Clone an expert on some instructions, then follow others that combine their parts anew."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gin
import numpy as np

from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.layers import SentenceEncoder
from tensor2robot.meta_learning.experiments import runs, trials
from tensor2robot.policies import RegressionPolicy
from tensor2robot.research.bcz.environment import SKILLS, InstructionEnv, Task, list_tasks
from tensor2robot.research.bcz.instructions import (
    Encoder,
    Reader,
    bag_of_words,
    draw_wording,
    word_likeness,
)
from tensor2robot.research.bcz.model import BCZModel, ConditionMode
from tensor2robot.research.shifts import InDimLight
from tensor2robot.rollouts import DemonstrationPolicy

_NUM_WORDINGS = 400  # Of each training task.


@gin.configurable
def run_bcz(
    out: Path,
    seed: int,
    encoder_cls: Callable[[], Encoder] = SentenceEncoder,
    num_episodes: int = 3000,
    noise: float = 0.008,
    num_trials: int = 200,
    subset: str = "test",
    by_words: bool = True,
) -> runs.Metrics:
    """Clones the expert on some instructions, and follows others in the words of `subset`.

    Args:
      encoder_cls: Makes a function from a sentence to its embedding.
      num_episodes: To train on.
      noise: On the expert's path, in metres.
      num_trials: For each success rate.
      by_words: Whether the policy is given what a `Reader` of `word_likeness` believes or, as in
        the paper, the sentence's own embedding.

    Returns:
      Success rates on the tasks of `subset`, and as `success_seen` on training's own.
        A wrong instruction is any of the other 11 that the scene allows. `success_bag_of_words`,
        `success_sentence_rule` and `success_word_rule` are the expert's, when a `Reader` of those
        words, of the sentence's embedding or of `word_likeness` tells it the task.
    """
    wordings = {
        task: [_draw_sentence(task, "train", key) for key in range(_NUM_WORDINGS)]
        for task in list_tasks("train")
    }
    examples = [(sentence, task) for task, sentences in wordings.items() for sentence in sentences]
    embed, texts = functools.cache(encoder_cls()), [text for text, _ in examples]
    readers = {  # Each ridge was chosen on validation wordings.
        "success_bag_of_words": Reader(bag_of_words(texts), examples, 10.0),
        "success_sentence_rule": Reader(embed, examples, 10.0),
        "success_word_rule": Reader(word_likeness(embed, texts), examples, 1.0),
    }
    encode = functools.cache(readers["success_word_rule"]) if by_words else embed
    model = BCZModel(cond_modality=ConditionMode.LANGUAGE_EMBEDDING, task_size=len(encode("size")))
    records = _collect(out / "demonstrations", model, encode, wordings, seed, num_episodes, noise)
    predictor = runs.learn(model, DefaultRecordInputGenerator(records), out, seed)
    env = InstructionEnv(subset)

    def instruct(sentence: str) -> RegressionPolicy:
        return RegressionPolicy(
            predictor, pack_fn=functools.partial(_pack_features, encode(sentence))
        )

    results: dict[str, list[bool]] = {}
    filmed, unseen, seen = [], list_tasks(subset), list_tasks("train")
    for trial in runs.progress(num_trials, "Testing"):
        key, film = runs.derive_seed(seed, subset, trial), trial < 2 * trials.NUM_FILMED
        env.task = unseen[trial % len(unseen)]
        sentence = _draw_sentence(env.task, subset, key)
        episode = trials.play(env, instruct(sentence), key, film)
        if film:
            filmed.append({sentence: episode})
        others = [Task(s, c) for s in SKILLS for c in env.colors if (s, c) != env.task]
        wrong = others[np.random.default_rng([key, 3]).integers(len(others))]
        played = {
            "success": episode,
            "success_wrong_instruction": trials.play(
                env, instruct(_draw_sentence(wrong, subset, key)), key
            ),
            "success_dim_light": trials.play(env, InDimLight(instruct(sentence)), key),
            "success_expert": trials.play(env, DemonstrationPolicy(env), key),
        }
        for name, reader in readers.items():
            is_right = reader.read(sentence, env.colors) == env.task
            results.setdefault(name, []).append(is_right and played["success_expert"].success)
        env.task = seen[trial % len(seen)]
        played["success_seen"] = trials.play(
            env, instruct(_draw_sentence(env.task, "train", key)), key
        )
        trials.note_results(results, played)
    trials.save_gif(out / "bcz.gif", filmed)
    return runs.summarize_results(results)


def _draw_sentence(task: Task, subset: str, key: int) -> str:
    random = np.random.default_rng([key, 2, *"".join(task).encode()])
    return draw_wording(*task, subset, random)


def _pack_features(embedding: np.ndarray, observation: dict[str, Any], *_: Any) -> dict[str, Any]:
    return {
        "image": observation["image"],
        "present/xyz": observation["xyz"],
        "present/target_close": observation["sensed_close"],
        "sentence_embedding": embedding,
    }


def _collect(
    folder: Path,
    model: BCZModel,
    encode: Encoder,
    wordings: Mapping[Task, list[str]],
    seed: int,
    count: int,
    noise: float,
) -> Path:
    env, specs = InstructionEnv("train"), runs.get_record_specs(model.preprocessor)
    horizon = specs["future/xyz_residual"].shape[0]

    def steps(number: int) -> Iterator[dict[str, Any]]:
        key = runs.derive_seed(seed, "train", number)
        env.reset_task(runs.derive_seed(seed, "train", number, 1))
        expert = trials.NoisyExpert(env, np.array([noise, noise, noise / 2, 0.25]), key)
        episode, random = trials.play(env, expert, key), np.random.default_rng([key, 2])
        labels = np.array([step.debug["label"] for step in episode.steps])
        for now, step in enumerate(episode.steps):
            times = now + np.arange(horizon)
            future = labels[np.minimum(times, len(labels) - 1)]
            yield _pack_features(encode(str(random.choice(wordings[env.task]))), step.obs) | {
                "future/xyz_residual": future[:, :3] - step.obs["xyz"],
                "future/target_close": future[:, 3:],
                "future/stop_token": (times[:, None] >= len(labels)).astype(np.float32),
            }

    return runs.collect(folder, specs, count, steps)
