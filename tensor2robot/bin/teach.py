"""`t2r teach`: make a task from a few demonstrations, or add to one."""

import argparse

from tensor2robot.errors import ConfigError

_OPTIONS = (
    "task",
    "cameras",
    "state",
    "action",
    "actions",
    "base",
    "add_to",
    "lerobot",
    "overwrite",
    "seed",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("demos", metavar="DEMOS", help="recorded episodes, or any data set that `t2r import` reads")
    add("--out", metavar="TASK", help="a .tflite or .onnx file, or a folder for a SavedModel")
    add("--lerobot", action="store_true", help="make --out a folder for `lerobot-rollout`")
    add("--task", help="which task's episodes to use, if DEMOS holds several")
    add("--base", metavar="EXPORT", help="adapt this meta-trained model, and fit nothing")
    add("--add_to", metavar="TASK", help="add DEMOS to this task, which is also the default --out")
    add(
        "--overwrite", action="store_true", help="discard demonstrations that the file at --out has"
    )
    add("--seed", type=int, default=0, help="for the palettes of colours")
    add = parser.add_argument_group(
        "streams, where what it finds is not what you want"
    ).add_argument
    add(
        "--cameras",
        nargs="*",
        metavar="KEY",
        help="the pictures to look at; none if no KEY follows",
    )
    add("--state", nargs="*", metavar="KEY", help="the vectors to read; none if no KEY follows")
    add("--action", nargs="+", metavar="KEY", help="the vectors to predict")
    add("--actions", choices=("absolute", "relative"), help="whether those are targets or changes")


def run(args: argparse.Namespace) -> None:
    from tensor2robot.teaching import teach

    if not args.out and not args.add_to:
        raise ConfigError("Name where to save the task with --out, such as task.tflite")
    teach(args.demos, args.out, **{name: getattr(args, name) for name in _OPTIONS})
