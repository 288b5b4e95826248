"""Adapt an export to one task's recorded demonstrations, or teach a saved task further."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from tensor2robot.bin import export
from tensor2robot.errors import ConfigError

if TYPE_CHECKING:
    from tensor2robot.predictors import Demonstration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "export",
        metavar="EXPORT",
        help="an export of a model that adapts, or a task that kept its demonstrations",
    )
    # With nargs="?", argparse would take no DEMOS after a flag.
    parser.add_argument(
        "demos", metavar="DEMOS", help="recorded episodes, or records of samples"
    ).required = False
    parser.add_argument("--out", help="a .tflite or .onnx file, or a folder that gets a version")
    parser.add_argument("--task", help="which task's episodes to use, if DEMOS holds several")
    teaching = parser.add_argument_group("teaching a task further, for which DEMOS is optional")
    teaching.add_argument(
        "--keep_demonstrations",
        action="store_true",
        help="save them with the task; a task that had them keeps them anyway",
    )
    teaching.add_argument(
        "--add_to", metavar="TASK", help="start from this saved task's demonstrations"
    )
    teaching.add_argument(
        "--drop",
        action="extend",
        nargs="+",
        type=int,
        default=[],
        metavar="N",
        help="leave out these of the task's demonstrations, numbered as by --list",
    )
    teaching.add_argument("--list", action="store_true", help="print the demonstrations")
    export.add_format_arguments(parser, "EXPORT's")


def run(args: argparse.Namespace) -> None:
    from tensor2robot.predictors import load_predictor
    from tensor2robot.predictors.demonstrations import read_one_task

    if not args.out and (args.demos or args.drop or not args.list):
        raise ConfigError("Name where to save the task with --out")
    if args.quantize and args.keep_demonstrations:
        raise ConfigError("A quantised policy is frozen. Drop --quantize or --keep_demonstrations.")
    if args.out:
        export.check_format_arguments(args, args.out, args.demos)
    predictor = load_predictor(args.export)
    task = load_predictor(args.add_to) if args.add_to else predictor
    earlier = task.demonstrations
    if not earlier and (args.add_to or not args.demos):
        raise ConfigError(
            f"{args.add_to or args.export} holds no demonstrations. Name them as DEMOS, and save "
            "them with --keep_demonstrations."
        )
    if not args.out:
        _list(earlier)
        return
    learner = dataclasses.replace(predictor.adaptable_manifest, description=task.description)
    more = read_one_task(args.demos, learner, args.task) if args.demos else []
    policy = predictor.edit(more, args.drop, task)
    keep = True if args.keep_demonstrations or earlier else None
    path = export.save(policy, args, args.out, args.demos, args.task, keep)
    print(f"Adapted {policy.model_path} (step {policy.global_step})")
    for name, value in policy.report.items():
        print(f"  {name}: {value:.4g}" if isinstance(value, float) else f"  {name}: {value}")
    if args.list:
        _list(policy.demonstrations)
    print(f"Saved {path}")


def _list(demonstrations: "tuple[Demonstration, ...]") -> None:
    for number, demonstration in enumerate(demonstrations):
        print(f"{number:>4}  {demonstration}")
