"""Adapt an export to one task's recorded demonstrations, and save the frozen policy."""

import argparse

from tensor2robot.errors import ExportError
from tensor2robot.export.formats import FORMATS, check_format
from tensor2robot.predictors.loading import load_predictor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("export", metavar="EXPORT", help="an export of a model that adapts")
    parser.add_argument("demos", metavar="DEMOS", help="recorded episodes, or records of samples")
    parser.add_argument(
        "--out", required=True, help="a .tflite file, or a folder that gets a new version"
    )
    parser.add_argument(
        "--format", choices=FORMATS, help="default: litert for a .tflite file, else EXPORT's"
    )
    parser.add_argument("--task", help="which task's episodes to use, if DEMOS holds several")
    parser.add_argument(
        "--allow_diverged", action="store_true", help="save the policy even if adapting diverged"
    )


def run(args: argparse.Namespace) -> None:
    if args.format:
        check_format(args.format, args.out)
    policy = load_predictor(args.export).adapt_to_episodes(args.demos, args.task)
    if policy.report.get("diverged") and not args.allow_diverged:
        raise ExportError(
            "Nothing was saved. To keep the best step's policy, add --allow_diverged."
        )
    path = policy.save(args.out, args.format)
    print(f"Adapted {policy.model_path} (step {policy.global_step})")
    for name, value in policy.report.items():
        print(f"  {name}: {value:.4g}" if isinstance(value, float) else f"  {name}: {value}")
    print(f"Saved {path}")
