"""`t2r inspect`: describe a data set, a run or an export."""

import argparse
import json
import logging
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from tensor2robot._internal import fs
from tensor2robot.config import add_gin_arguments, parse_gin_config
from tensor2robot.errors import ConfigError, DataError

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "path",
        nargs="+",
        help="records (files, folders, globs or FOLDER:SPLIT); data that `t2r import` reads; the "
        "folder of a run; an export",
    )
    add("--json", action="store_true", help="print JSON")
    add("--contact_sheet", metavar="FILE.png", help="draw some of the images")
    add("--plot", metavar="FILE.png", help="draw one episode's actions")
    add(
        "--plot_key",
        nargs="+",
        metavar="KEY",
        help="the streams to plot (default: the model's labels, or else the actions)",
    )
    add("--episode", type=int, default=0, metavar="N", help="the one to plot (default: 0)")
    add("--format", help="the importer that reads PATH (default: the one that recognises it)")
    add("--max_records", type=_positive, metavar="N", help="stop after N records")
    add("--task_key", metavar="KEY", help="the key that names tasks (default: task)")
    add("--min_episodes", type=_positive, metavar="N", help="list the tasks that have fewer than N")
    add_gin_arguments(parser)
    parser.epilog = "With a gin config, every record is checked against train_eval_model.t2r_model."


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> None:
    path = fs.normalize(args.path[0])
    found = None if args.format or args.path[1:] else _training_run(path) or _result(path)
    if found is None:
        return _inspect_data(args)
    if args.contact_sheet or args.plot:
        raise ConfigError(f"--contact_sheet and --plot: expected a data set, found {path}")
    _print(args, *found)


def _training_run(path: str) -> tuple[dict[str, Any], Iterable[str]] | None:
    """The report and the lines that describe a training folder, if this is one."""
    from tensor2robot._internal import run_folder
    from tensor2robot.bin import inspect_text

    if not run_folder.is_training_folder(path):
        return None
    from tensor2robot.training.model_dir import describe_run, format_run

    report = describe_run(path) or {}
    if report["checkpoints"] and report["finished"] is not False:
        words = ["export"]
    else:
        words = ["train", "--gin_configs", report["config"] or "model.gin"]
    report["next"] = shlex.join(["t2r", *words, "--model_dir", path])
    return report, [format_run(report), *inspect_text.next_lines(report)]


def _result(path: str) -> tuple[dict[str, Any], Iterable[str]] | None:
    """The report and the lines that describe an experiment that has ended, or an export."""
    from tensor2robot.bin import inspect_text
    from tensor2robot.predictors import describe_export

    report_path = os.path.join(path, "report.json")
    if fs.exists(report_path) and fs.exists(os.path.join(path, "settings.json")):
        report = fs.read_json(report_path, DataError, format_version=1)
    elif report := describe_export(path):
        adapts = "adapt" in report["signatures"]
        words = ["adapt", path, "DEMOS", "--out", "task.tflite"] if adapts else ["serve", path]
        report["next"] = shlex.join(["t2r", *words])
    return (report, inspect_text.model_lines(report)) if report else None


def _inspect_data(args: argparse.Namespace) -> None:
    from tensor2robot.bin import inspect_text
    from tensor2robot.data import inspection, previews
    from tensor2robot.data.storage import format_count

    model, generator = _configured(args)
    task_key = args.task_key or getattr(generator, "group_key", "task")
    min_episodes = args.min_episodes or getattr(generator, "group_size", None)
    importer = args.format or inspection.find_importer(args.path)
    if importer and model is not None:
        raise ConfigError(f"A model is checked against records. First run: {_next(args, importer)}")
    if importer:
        report = inspection.inspect_source(
            importer, args.path, args.task_key, min_episodes, args.max_records
        )
    else:
        report = inspection.inspect_dataset(
            args.path, model, task_key, min_episodes, args.max_records
        )
    is_check = model is not None or args.min_episodes
    faults = [p for p in report["problems"] if is_check or p["kind"] == "damage"]
    report["next"] = None if faults else _next(args, importer, model)
    _print(args, report, inspect_text.data_lines(report, model))

    if args.contact_sheet:
        count = previews.RECORDS if report["steps"] is None else previews.EPISODES
        numbers = previews.pick_evenly(report["records"], count)
        previews.write_contact_sheet(
            inspection.pick_episodes(importer, args.path, numbers), args.contact_sheet
        )
        _log.info(f"Drew {args.contact_sheet}")
    if args.plot:
        if not 0 <= args.episode < report["records"]:
            raise ConfigError(
                f"--episode: expected 0 to {report['records'] - 1}, found {args.episode}"
            )
        for episode in inspection.pick_episodes(importer, args.path, [args.episode]):
            labels = [] if model is None else inspection.label_keys(model)
            keys = args.plot_key or [key for key in labels if key in episode.steps]
            previews.write_plot(episode, keys, args.plot)
        _log.info(f"Drew {args.plot}")
    if faults:
        found = format_count(len(faults), "problem")
        raise DataError(f"Found {found}. The first: {inspect_text.problem(faults[0])}")


def _next(args: argparse.Namespace, importer: str | None, model: Any = None) -> str:
    """The command that takes this data one step nearer to a policy."""
    name = re.split(r"[.:]", os.path.basename(os.path.abspath(fs.normalize(args.path[0]))))[0]
    if importer:
        words = ["import", importer, *args.path, "--out", f"records/{name}"]
    elif model is None:
        words = ["inspect", *args.path, "--gin_configs", "model.gin"]
    else:
        words = ["train", "--model_dir", f"runs/{name}"]
        for flag in ("gin_configs", "gin_bindings"):
            if values := getattr(args, flag):
                words += [f"--{flag}", *values]
    return shlex.join(["t2r", *words])


def _configured(args: argparse.Namespace) -> tuple[Any, Any]:
    """The model and the training input generator that gin describes, or None for each."""
    if not args.gin_configs and not args.gin_bindings:
        return None, None
    import gin

    parse_gin_config(args.gin_configs, args.gin_bindings)
    bound = gin.get_bindings("train_eval_model")
    if args.gin_configs and bound.get("t2r_model") is None:
        raise ConfigError("Expected the gin config to bind train_eval_model.t2r_model, found none")
    return bound.get("t2r_model"), bound.get("input_generator_train")


def _print(args: argparse.Namespace, report: Mapping[str, Any], lines: Iterable[str]) -> None:
    print(json.dumps(report, indent=2, ensure_ascii=False) if args.json else "\n".join(lines))
