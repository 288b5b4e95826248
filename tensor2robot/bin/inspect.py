"""`t2r inspect`: describe a data set or an export."""

import argparse
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensor2robot.bin.config import add_gin_arguments, parse_gin_config
from tensor2robot.errors import ConfigError, DataError

_MAX_TASKS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="+", help="record files, folders or globs; an RLDS FOLDER[:SPLIT]; an export"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--contact_sheet", metavar="FILE.png", help="draw some of the images")
    parser.add_argument("--max_records", type=_positive, metavar="N", help="stop after N records")
    parser.add_argument(
        "--task_key", metavar="KEY", help="the key that names tasks (default: task)"
    )
    parser.add_argument(
        "--min_episodes", type=_positive, metavar="N", help="list the tasks that have fewer than N"
    )
    add_gin_arguments(parser)
    parser.epilog = "With a gin config, every record is checked against train_eval_model.t2r_model."


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> None:
    from tensor2robot.predictors import describe_export

    if len(args.path) == 1 and (export := describe_export(args.path[0])) is not None:
        if args.contact_sheet:
            raise ConfigError(
                f"--contact_sheet: expected a data set, found the export {args.path[0]}"
            )
        _print(args, export, _export_lines(export))
        return

    from tensor2robot.data.contact_sheet import write_contact_sheet
    from tensor2robot.data.inspection import inspect_dataset

    model, generator = _configured(args)
    task_key = args.task_key or getattr(generator, "group_key", "task")
    min_episodes = args.min_episodes or getattr(generator, "group_size", None)
    report = inspect_dataset(args.path, model, task_key, min_episodes, args.max_records)
    _print(args, report, _data_lines(report, model))
    if args.contact_sheet:
        write_contact_sheet(args.path, args.contact_sheet)
        logging.getLogger("tensor2robot").info(f"Drew {args.contact_sheet}")
    is_check = model is not None or args.min_episodes
    if faults := [p for p in report["problems"] if is_check or p["kind"] == "damage"]:
        raise DataError(f"Found {_count(len(faults), 'problem')}. The first: {_problem(faults[0])}")


def _configured(args: argparse.Namespace) -> tuple[Any, Any]:
    """The model and the training input generator that gin describes, or None for each."""
    import gin

    if not args.gin_configs and not args.gin_bindings:
        return None, None
    parse_gin_config(args.gin_configs, args.gin_bindings)
    bound = gin.get_bindings("train_eval_model")
    if args.gin_configs and bound.get("t2r_model") is None:
        raise ConfigError("Expected the gin config to bind train_eval_model.t2r_model, found none")
    return bound.get("t2r_model"), bound.get("input_generator_train")


def _print(args: argparse.Namespace, report: Mapping[str, Any], lines: Iterator[str]) -> None:
    print(json.dumps(report, indent=2, ensure_ascii=False) if args.json else "\n".join(lines))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _tensor(fields: Mapping[str, Any]) -> str:
    shape = ",".join("?" if size is None else str(size) for size in fields["shape"] or [])
    return f"{fields['dtype']}[{shape}] {fields.get('data_format') or ''}".rstrip()


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _export_lines(export: Mapping[str, Any]) -> Iterator[str]:
    for key, value in export.items():
        title = key.replace("_", " ")
        if key.endswith("_spec") and value:
            yield f"{title}:"
            optional = {
                k: "optional" if spec.get("is_optional") else "" for k, spec in value.items()
            }
            yield from _table([(k, _tensor(spec), optional[k]) for k, spec in value.items()])
        elif value not in (None, "", {}):
            yield f"{title}: {', '.join(map(str, value)) if isinstance(value, list) else value}"


def _data_lines(report: Mapping[str, Any], model: Any) -> Iterator[str]:
    records, keys = report["records"], report["keys"]
    compression = "".join(f", {name}" for name in report["compression"] if name != "none")
    yield (
        f"{'' if report['complete'] else 'The first '}{_count(records, 'record')} "
        f"({report['format']}) in {_count(len(report['files']), 'file')}, "
        f"{report['bytes'] / 1e6:,.2f} MB{compression}"
    )
    if report["steps"] is not None:
        low, high = report["episode_lengths"]
        span = f"{low}" if low == high else f"{low} to {high}"
        yield f"Each is an episode of {span} steps: {_count(report['steps'], 'step')} in all"
    if len(report["splits"]) > 1:
        yield f"This is one of the splits {', '.join(report['splits'])}. Choose with FOLDER:SPLIT"
    yield "\nKeys:"
    yield from _table([_key_row(key, fields, report) for key, fields in keys.items()])
    if report["unreadable_keys"]:
        yield f"  With no values, or of no supported type: {', '.join(report['unreadable_keys'])}"
    if tasks := report["tasks"]:
        yield f"\n{_count(len(tasks), 'task')}, with the records of each:"
        yield from _table([(str(n), repr(name)) for name, n in list(tasks.items())[:_MAX_TASKS]])
        yield from [f"  and {len(tasks) - _MAX_TASKS} more"] * (len(tasks) > _MAX_TASKS)
    yield from _spec_lines(report)
    if report["problems"]:
        yield "\nProblems:"
        yield from (f"  {_problem(problem)}" for problem in report["problems"])
    elif model is not None:
        yield f"\nEvery record that was read matches {type(model).__name__}'s specs."


def _key_row(key: str, fields: Mapping[str, Any], report: Mapping[str, Any]) -> tuple[str, ...]:
    notes = []
    if fields["min"] is not None:
        low, high = (
            f"{n:.5g}" if isinstance(n, float) else n for n in (fields["min"], fields["max"])
        )
        notes.append(f"always {low}" if fields["min"] == fields["max"] else f"{low} to {high}")
    if fields["non_finite"]:
        notes.append(f"{fields['non_finite']:,} not finite")
    if len(sizes := fields["image_sizes"]) > 1:
        notes.append(f"images of {len(sizes)} sizes, such as {sizes[0]} and {sizes[-1]}")
    if fields["records"] < report["records"]:
        notes.append(f"in {fields['records']:,} of {report['records']:,} records")
    each = "" if report["steps"] is None else "step" if fields["per_step"] else "episode"
    return key, _tensor(fields), each and f"per {each}", "; ".join(notes)


def _spec_lines(report: Mapping[str, Any]) -> Iterator[str]:
    specs = {
        key: {field: value for field, value in spec.items() if field != "is_sequence"}
        for key, spec in report["specs"].items()
    }
    of = "" if report["steps"] is None else " of one step"
    yield f"\nSpecs{of} for Python:\n  t2r.TensorSpecStruct({{"
    for key, spec in specs.items():
        rest = "".join(f", {k}={v!r}" for k, v in spec.items() if k not in ("shape", "dtype"))
        yield f"      {key!r}: t2r.ExtendedTensorSpec({spec['shape']}, {spec['dtype']!r}{rest}),"
    yield "  })\n\nThe same for gin:\n  {"
    yield from (f"      {key!r}: {spec}," for key, spec in specs.items())
    yield "  }"


def _problem(problem: Mapping[str, Any]) -> str:
    if not problem["places"]:
        return str(problem["message"])
    more = ["..."] * (problem["count"] > len(problem["places"]))
    places = "".join(f"\n      {place}" for place in [*problem["places"], *more])
    return f"{problem['message']}\n    in {_count(problem['count'], 'record')}:{places}"
