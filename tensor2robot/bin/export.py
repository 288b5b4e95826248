"""Export a checkpoint, or convert an export to another format."""

import argparse
import copy
import logging
import os
import re
from typing import Any

from tensor2robot.bin.config import add_gin_arguments, parse_gin_config
from tensor2robot.errors import ConfigError
from tensor2robot.export.formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_gin_arguments(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model_dir",
        help="a training folder or one checkpoint; with no gin files, the run's own config is read",
    )
    source.add_argument("--from_export", metavar="EXPORT", help="convert this export instead")
    parser.add_argument(
        "--out",
        "--export_dir",
        help="a folder of versions, or a .tflite file; default: MODEL_DIR/export/FORMAT",
    )
    parser.add_argument(
        "--format", choices=FORMATS, help="default: litert for a .tflite file, else savedmodel"
    )


def run(args: argparse.Namespace) -> None:
    print(_convert(args) if args.from_export else _export(args))


def _convert(args: argparse.Namespace) -> str:
    from tensor2robot.predictors import load_predictor

    if not args.out or args.gin_configs or args.gin_bindings:
        raise ConfigError("--from_export needs --out, and takes no gin config")
    return load_predictor(args.from_export).save(args.out, args.format)


def _export(args: argparse.Namespace) -> str:
    from tensor2robot.checkpoints import find_checkpoint
    from tensor2robot.export import export_model
    from tensor2robot.export.formats import default_format

    files = args.gin_configs
    if not files and args.model_dir:
        files = _operative_config(os.path.dirname(find_checkpoint(args.model_dir).path))
    parse_gin_config(files, args.gin_bindings)
    model_dir = args.model_dir or _bound("export_model.model_dir", "train_eval_model.model_dir")
    if not model_dir:
        raise ConfigError("Name what to export with --model_dir or --from_export")
    checkpoint = find_checkpoint(model_dir)
    model = _bound("export_model.t2r_model", "train_eval_model.t2r_model")
    if model is None:
        raise ConfigError(
            f"No gin config names the model of {model_dir}. Pass --gin_configs that bind "
            "train_eval_model.t2r_model, or call export_model from Python."
        )
    out = args.out or _bound("export_model.export_dir")
    format = args.format or _bound("export_model.format") or default_format(out or "")
    out = out or os.path.join(os.path.dirname(checkpoint.path), "export", format)
    return str(export_model(model, checkpoint.path, out, format))


def _operative_config(model_dir: str) -> list[str]:
    """The newest config that the trainer saved, if it saved any."""
    from tensor2robot.export.versions import file_system

    names = file_system(model_dir).listdir(model_dir)
    matches = [m for name in names if (m := re.fullmatch(r"operative_config-(\d+)\.gin", name))]
    if not matches:
        return []
    path = os.path.join(model_dir, max(matches, key=lambda match: int(match[1]))[0])
    logging.getLogger("tensor2robot").info("Reading %s", path)
    return [path]


def _bound(*names: str) -> Any:
    """The value of the first of these parameters that gin has one for."""
    import gin

    for name in names:
        try:
            binding = gin.query_parameter(name)
        except ValueError:
            continue
        if (value := copy.deepcopy(binding)) is not None:  # Copying is how gin resolves references.
            return value
    return None
