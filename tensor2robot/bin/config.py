"""The flags that name gin files and bindings."""

import argparse

from tensor2robot.config import parse_gin_config

__all__ = ["add_gin_arguments", "parse_gin_config"]


def add_gin_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `--gin_configs` and `--gin_bindings`."""
    parser.add_argument(
        "--gin_configs",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE",
        help="gin files, separated by commas or spaces; later ones win",
    )
    parser.add_argument(
        "--gin_bindings",
        action="extend",
        nargs="+",
        default=[],
        metavar="BINDING",
        help="bindings applied after the files, such as 'train_eval_model.seed = 1'",
    )
