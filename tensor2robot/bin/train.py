"""Train or evaluate the model that gin describes."""

import argparse

from tensor2robot.config import add_gin_arguments, parse_gin_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_gin_arguments(parser)
    parser.add_argument("--model_dir", help="the run's folder, in place of the config's")


def run(args: argparse.Namespace) -> None:
    from tensor2robot._internal.run_folder import describe_metrics
    from tensor2robot.training import train_eval_model

    # As a binding, so that the operative config records it.
    folder = [f"train_eval_model.model_dir = {args.model_dir!r}"] if args.model_dir else []
    parse_gin_config(args.gin_configs, [*(args.gin_bindings or []), *folder])
    result = train_eval_model()
    print(f"{result.model_dir} is at step {result.step}")
    for name, values in result.metrics.items():
        print(f"{name}: {describe_metrics(values)}")
