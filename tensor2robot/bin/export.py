"""Export a checkpoint, or convert an export to another format."""

import argparse
import copy
import logging
import os
import sys
from typing import TYPE_CHECKING, Any

from tensor2robot._internal import run_folder
from tensor2robot.config import add_gin_arguments, parse_gin_config
from tensor2robot.errors import ConfigError

if TYPE_CHECKING:
    from tensor2robot.checkpoints.files import Checkpoint
    from tensor2robot.predictors import AbstractPredictor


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
        help="a folder of versions, or a .tflite or .onnx file; default: MODEL_DIR/export/FORMAT",
    )
    add_format_arguments(parser, "savedmodel")


def add_format_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    """Adds the flags that `save` reads."""
    group = parser.add_argument_group("format")
    group.add_argument(
        "--format",
        help="savedmodel, litert, onnx, another package's, or module:attribute; default: that of "
        f"the file's suffix, else {default}",
    )
    group.add_argument(
        "--quantize", choices=("float16", "int8"), help="write a smaller LiteRT policy"
    )
    group.add_argument(
        "--calibration",
        nargs="+",
        metavar="EPISODES",
        help="recorded episodes on which --quantize is calibrated and measured",
    )
    group.add_argument(
        "--tolerance",
        type=float,
        help="how much of an output's range --quantize may change it by; default: 0.05",
    )
    group.add_argument(
        "--overwrite", action="store_true", help="discard demonstrations that the file at OUT has"
    )


def check_format_arguments(args: argparse.Namespace, out: str, demos: Any = None) -> str:
    """Returns the format to write if nothing else decides, or raises before any work is done."""
    from tensor2robot.export import formats

    if not args.quantize:
        if args.calibration or args.tolerance is not None:
            raise ConfigError("--calibration and --tolerance have no effect without --quantize")
        return formats.choose(args.format, out).name
    if (name := formats.choose(args.format, out, formats.LITERT).name) != formats.LITERT:
        raise ConfigError(f"--quantize writes the format litert, not {name}")
    if not (args.calibration or demos):
        raise ConfigError("--quantize is measured on your episodes. Name them with --calibration.")
    return name


def save(
    predictor: "AbstractPredictor",
    args: argparse.Namespace,
    out: str,
    demos: Any = None,
    task: str | None = None,
    keep_demonstrations: bool | None = None,
) -> str:
    """Writes what `predictor` serves, as the format's flags say, and returns the path."""
    if not args.quantize:
        return predictor.save(
            out, args.format, keep_demonstrations=keep_demonstrations, overwrite=args.overwrite
        )
    from tensor2robot.predictors import quantize

    episodes, task = (args.calibration, None) if args.calibration else (demos, task)
    options = {} if args.tolerance is None else {"tolerance": args.tolerance}
    report = quantize(
        predictor, out, episodes, args.quantize, task=task, overwrite=args.overwrite, **options
    )
    print(report, file=sys.stderr)  # Scripts read the path from stdout.
    return report.path


def run(args: argparse.Namespace) -> None:
    print(_convert(args) if args.from_export else _export(args))


def _convert(args: argparse.Namespace) -> str:
    from tensor2robot.predictors import load_predictor

    if not args.out or args.gin_configs or args.gin_bindings:
        raise ConfigError("--from_export needs --out, and takes no gin config")
    check_format_arguments(args, args.out)
    predictor = load_predictor(args.from_export)
    return save(predictor, args, args.out, keep_demonstrations=bool(predictor.demonstrations))


def _export(args: argparse.Namespace) -> str:
    from tensor2robot.checkpoints import find_checkpoint
    from tensor2robot.export import export_model
    from tensor2robot.predictors import load_predictor

    files = args.gin_configs
    if not files and args.model_dir:
        files = _operative_config(find_checkpoint(args.model_dir))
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
    args.format = args.format or _bound("export_model.format")
    format = check_format_arguments(args, out or "")
    folder = args.quantize or format.replace(":", ".")
    out = out or os.path.join(os.path.dirname(checkpoint.path), "export", folder)
    if args.quantize:
        return save(load_predictor(checkpoint.path, model), args, out)
    return str(export_model(model, checkpoint.path, out, format, overwrite=args.overwrite))


def _operative_config(checkpoint: "Checkpoint") -> list[str]:
    """The config that trained a checkpoint, if the trainer saved it."""
    if not (path := run_folder.find_config(os.path.dirname(checkpoint.path), checkpoint.step)):
        return []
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
