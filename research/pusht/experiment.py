"""Train a flow head and a squared-error head on the same data, and score both in gym-pusht."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import gymnasium
import numpy as np

from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.data.importers import Episode, import_episodes
from tensor2robot.data.importers.formats import zarr
from tensor2robot.errors import DataError, check_choice, import_extra
from tensor2robot.meta_learning.experiments import runs, trials
from tensor2robot.policies import RegressionPolicy
from tensor2robot.predictors import load_predictor
from tensor2robot.research.pusht.model import find_later_poses
from tensor2robot.research.shifts import Late
from tensor2robot.specs.window import CHUNK_MASK

_SUFFIXES = {"flow": "", "mse": "_mse"}
_FILM_SIZE = 192


def _read_demonstrations(source: Path) -> Iterator[Episode]:
    """Diffusion Policy's Zarr, under the names of gym-pusht's observations."""
    for episode in zarr.read_episodes(source):
        steps = episode.steps
        shapes = {key: np.shape(steps.get(key, ()))[1:] for key in ("state", "action")}
        if shapes != {"state": (5,), "action": (2,)}:
            raise DataError(
                f"{source}: expected Push-T's state of 5 numbers and action of 2, found {shapes}"
            )
        state = np.asarray(steps["state"])
        streams = {"state": state, "agent_pos": state[:, :2], "action": steps["action"]}
        streams["goals"] = find_later_poses(state[:, 2:])
        yield episode.replace(steps=streams | ({"pixels": steps["img"]} if "img" in steps else {}))


def _make_env(has_camera: bool) -> Any:
    import_extra("gym_pusht", "pusht", "This experiment")
    return gymnasium.make(
        "gym_pusht/PushT-v0",
        obs_type="pixels_agent_pos" if has_camera else "state",
        visualization_width=_FILM_SIZE,
        visualization_height=_FILM_SIZE,
    )


@gin.configurable
def run_pusht(
    out: Path,
    seed: int,
    model_cls: Callable[[], Any] = gin.REQUIRED,
    source: str | None = None,
    heads: Sequence[str] = ("flow", "mse"),
    num_trials: int = 200,
    subset: str = "test",
    name: str = "pusht",
) -> runs.Metrics:
    """Imports the demonstrations, trains each head, and plays its export from new starts.

    Args:
      model_cls: Makes the model, in the gin scope that has a head's name.
      source: Diffusion Policy's `pusht_cchi_v7_replay.zarr`. None: `pusht` in `$T2R_SAMPLES`.
      heads: Those of "flow" and "mse" to run.
      num_trials: Each head gets the same starts.
    """
    suffixes = {head: _SUFFIXES[check_choice("run_pusht.heads", head, _SUFFIXES)] for head in heads}
    results: dict[str, list[Any]] = {}
    filmed: list[dict[str, trials.Rollout]] = [
        {} for _ in range(min(num_trials, trials.NUM_FILMED))
    ]
    for head, suffix in reversed(suffixes.items()):
        with gin.config_scope(head):
            model = model_cls()
            specs = runs.get_record_specs(model.preprocessor)
            env, episodes = (
                _make_env("pixels" in specs),
                _import_demonstrations(source, out / "episodes", specs),
            )
            runs.learn(model, DefaultRecordInputGenerator(episodes), out / head, seed)
            policy = RegressionPolicy(
                load_predictor(out / head / "export", seed=seed), action_space=env.action_space
            )
        for trial in runs.progress(num_trials, f"Testing {head}"):
            is_filmed = trial < len(filmed)
            played = trials.play(env, policy, runs.derive_seed(seed, subset, trial), is_filmed)
            best = max((step.reward for step in played.steps), default=0.0)
            results.setdefault(f"max_reward{suffix}", []).append(best)
            results.setdefault(f"success{suffix}", []).append(played.success)
            if is_filmed:
                filmed[trial][head] = played
        if head == "flow":
            for trial in runs.progress(math.ceil(num_trials / 2), "Late"):
                played = trials.play(env, Late(policy, 1), runs.derive_seed(seed, subset, trial))
                results.setdefault("success_late", []).append(played.success)
    trials.save_gif(out / f"{name}.gif", filmed)
    return runs.summarize_results(dict(sorted(results.items())))


def run_pusht_image(out: Path, seed: int) -> runs.Metrics:
    """Runs `configs/pusht_image.gin` in the folder `out` with `seed`, and returns the scores."""
    return run_pusht(out, seed, name="pusht_image")


def _import_demonstrations(source: str | None, folder: Path, specs: Mapping[str, Any]) -> Path:
    path = Path(source or Path(os.environ.get("T2R_SAMPLES", ""), "pusht")).expanduser()
    if not any(folder.glob("*.tfrecord*")):
        if not path.exists():
            raise DataError(
                f"Expected Push-T's demonstrations, found nothing at {path}. Set run_pusht.source "
                "to pusht_cchi_v7_replay.zarr. research/pusht/README.md says where to get it."
            )
        import_episodes(
            _read_demonstrations,
            path,
            folder,
            keys=[key for key in specs if key != CHUNK_MASK],
            image_format="png",
        )
    return folder
