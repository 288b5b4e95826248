"""Score a policy in an environment, or an export on recorded tasks."""

import argparse
import importlib

from tensor2robot.bin import rollout_stage
from tensor2robot.errors import ConfigError

_DATA_FLAGS = ("task_key", "tasks", "subset", "model_dir", "fine_tune", "actions", "label_key")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", help="the folder that gets the report, and its GIF or plot")
    rollout_stage.add_arguments(parser)
    group = parser.add_argument_group("on recorded tasks, with no environment")
    group.add_argument("--data", help="episodes or records of several tasks")
    group.add_argument(
        "--task_key", help="the record key that names the task (default: task); '' for each file"
    )
    group.add_argument(
        "--model_dir", help="the run whose split says what is held out (default: around EXPORT)"
    )
    group.add_argument(
        "--subset",
        choices=("test", "validation"),
        help="which of the split's tasks (default: test)",
    )
    group.add_argument("--tasks", nargs="+", metavar="NAME", help="in place of the split's")
    group.add_argument(
        "--actions",
        nargs="+",
        metavar="[LABEL=]KIND",
        help="absolute (a target, such as a pose) or relative (a change or a velocity), for the "
        "controls that stay still and keep their velocity (default: show both)",
    )
    group.add_argument(
        "--label_key", nargs="+", metavar="LABEL", help="the labels to score (default: all)"
    )
    group.add_argument(
        "--fine_tune",
        metavar="DIR",
        help="add the fine-tuning control: pre-train the base model of --gin_configs in DIR",
    )


def run(args: argparse.Namespace) -> None:
    others, need = (
        (rollout_stage.ENV_FLAGS, "cannot go with") if args.data else (_DATA_FLAGS, "needs")
    )
    if given := [name for name in others if getattr(args, name) is not None]:
        raise ConfigError(f"--{given[0]} {need} --data")
    rollout_stage.read_config(args)
    if args.data:
        command = importlib.import_module("tensor2robot.meta_learning.evaluation.command")
        command.score_recorded(args)
    else:
        rollout_stage.run_stage(args, "eval")
