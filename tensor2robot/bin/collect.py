"""Run a policy in an environment and record its episodes."""

import argparse

from tensor2robot.bin import rollout_stage
from tensor2robot.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", "--root_dir", help="the folder that gets the episodes, after any that it has"
    )
    parser.add_argument(
        "--loop",
        action="store_true",
        help="run collect_eval_loop as gin describes it, to collect and evaluate beside a trainer",
    )
    rollout_stage.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    flags = ("export", "seed", "num_demos", *rollout_stage.ENV_FLAGS)
    if args.loop and (given := [name for name in flags if getattr(args, name) is not None]):
        raise ConfigError(f"--loop takes its settings from gin, so set the {given[0]} there")
    rollout_stage.read_config(args)
    if not args.loop:
        return rollout_stage.run_stage(args, "collect")
    from tensor2robot.rollouts import collect_eval_loop

    step = collect_eval_loop(root_dir=args.out) if args.out else collect_eval_loop()
    print(f"The last policy was of step {step}")
