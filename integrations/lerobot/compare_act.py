"""Trains LeRobot's ACT on the demonstrations of `t2r run pick_place`, and tries it in its layouts.

It runs in LeRobot's environment, with `mujoco<4` and `lerobot[training]` added.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference
from lerobot_policy_t2r.writing import write_dataset

from tensor2robot.research.simulation.pick_place import PickPlaceEnv

_NAMES = {"wrist": "observation.images.wrist", "hand": "observation.state"}
# ACT's own are for long episodes and 100,000 steps. These episodes have about 35.
_SETTINGS = {"chunk_size": 10, "n_action_steps": 10, "optimizer_lr": 1e-4, "push_to_hub": "false"}


def train(run: Path, steps: int, flags: list[str]) -> list[Path]:
    """Returns the checkpoints from halfway and the end."""
    write_dataset(str(run / "demos"), "local/demos", str(run / "lerobot"), 10, _NAMES)
    command = [sys.executable, "-m", "lerobot.scripts.lerobot_train", "--policy.type=act"]
    command += [f"--policy.{name}={value}" for name, value in _SETTINGS.items()]
    command += ["--dataset.repo_id=local/demos", f"--dataset.root={run / 'lerobot'}"]
    command += [f"--output_dir={run / 'act'}", f"--steps={steps}", f"--save_freq={steps // 2}"]
    subprocess.run([*command, "--num_workers=0", "--trackio.enable=false", *flags], check=True)
    return sorted(run.glob("act/checkpoints/[0-9]*/pretrained_model"))


def score(checkpoint: Path, layouts: list[int], played: int) -> float:
    """The share of successes, if it plays that many actions of each chunk."""
    policy, env, successes = ACTPolicy.from_pretrained(checkpoint), PickPlaceEnv(), 0
    before, after = make_pre_post_processors(policy.config, str(checkpoint))
    policy.config.n_action_steps = played
    for seed in layouts:
        seen, is_over = env.reset(seed=seed)[0], False
        policy.reset()
        while not is_over:
            frame = {name: seen[key] for key, name in _NAMES.items()}
            batch = before(prepare_observation_for_inference(frame, torch.device("cpu")))
            seen, _, has_ended, is_late, info = env.step(
                after(policy.select_action(batch))[0].numpy()
            )
            is_over = has_ended or is_late
        successes += info["success"]
    return successes / len(layouts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to lerobot-train.")
    parser.add_argument("run", type=Path, help="the folder of `t2r run pick_place`")
    parser.add_argument("--steps", type=int, default=1000)
    args, flags = parser.parse_known_args()
    start = time.monotonic()
    checkpoints = train(args.run, args.steps, flags)
    print(f"Training took {time.monotonic() - start:.0f} s")
    layouts = json.loads((args.run / "layouts.json").read_text())["seeds"]
    for checkpoint in checkpoints:
        for played in (3, 10):
            success = score(checkpoint, layouts, played)
            print(f"Step {checkpoint.parent.name}, playing {played} of each chunk: {success:.2f}")


if __name__ == "__main__":
    main()
