"""The reports of `t2r inspect`, as lines of text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensor2robot._internal.text import format_table
from tensor2robot.data.sidecars import format_description
from tensor2robot.data.storage import format_count
from tensor2robot.specs.description import Description

_MAX_TASKS, _MAX_NOTES = 12, 30


def _tensor(fields: Mapping[str, Any]) -> str:
    shape = ",".join("?" if size is None else str(size) for size in fields["shape"] or [])
    return f"{fields['dtype']}[{shape}] {fields.get('data_format') or ''}".rstrip()


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    return format_table(rows, indent="  ").splitlines()


def model_lines(model: Mapping[str, Any]) -> Iterator[str]:
    for key, value in model.items():
        title = key.replace("_", " ")
        if key.endswith("_spec") and value:
            yield f"{title}:"
            optional = {
                k: "optional" if spec.get("is_optional") else "" for k, spec in value.items()
            }
            yield from _table([(k, _tensor(spec), optional[k]) for k, spec in value.items()])
        elif isinstance(value, Mapping) and value:
            yield f"{title}:"
            yield from _table([(str(name), _words(inner)) for name, inner in value.items()])
        elif value not in (None, "", {}, []):
            yield f"{title}: {_words(value)}"


def _words(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_words(inner)}" for name, inner in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def data_lines(report: Mapping[str, Any], model: Any) -> Iterator[str]:
    records, keys = report["records"], report["keys"]
    is_source = "importer" in report
    noun = "episode" if is_source and report["steps"] is not None else "record"
    start = f"{'' if report['complete'] else 'The first '}{format_count(records, noun)}"
    if is_source:
        yield f"{start} to import ({report['format']})"
    else:
        compression = "".join(f", {name}" for name in report["compression"] if name != "none")
        yield (
            f"{start} ({report['format']}) in {format_count(len(report['files']), 'file')}, "
            f"{report['bytes'] / 1e6:,.2f} MB{compression}"
        )
    if report["steps"] is not None:
        low, high = report["episode_lengths"]
        span = f"{low}" if low == high else f"{low} to {high}"
        rate = f", at {report['fps']:g} a second" if report["fps"] else ""
        total = format_count(report["steps"], "step")
        yield f"Each is an episode of {span} steps: {total} in all{rate}"
    if len(report["splits"]) > 1:
        how = "`t2r import --split`" if is_source else "FOLDER:SPLIT"
        yield f"The data has the splits {', '.join(report['splits'])}. Choose with {how}"
    yield "\nKeys:"
    yield from _table([_key_row(key, fields, report) for key, fields in keys.items()])
    if report["unreadable_keys"]:
        yield f"  With no values, or of no supported type: {', '.join(report['unreadable_keys'])}"
    if lines := format_description(Description.from_json(report["description"])):
        yield "\nDescription:"
        yield from (f"  {line}" for line in lines)
    if tasks := report["tasks"]:
        yield f"\n{format_count(len(tasks), 'task')}, with the {noun}s of each:"
        yield from _table([(str(n), repr(name)) for name, n in list(tasks.items())[:_MAX_TASKS]])
        if len(tasks) > _MAX_TASKS:
            yield f"  and {len(tasks) - _MAX_TASKS} more"
    if notes := report["notes"]:
        yield "\nNotes of the import to come:" if is_source else "\nNotes of the import:"
        yield from (f"  {line}" for line in notes[:_MAX_NOTES])
        if len(notes) > _MAX_NOTES:
            yield f"  and {len(notes) - _MAX_NOTES} more"
    yield from _found_lines(report, "warnings")
    if needs_model := not is_source and model is None:
        yield from next_lines(report, ", with a model of the specs below in model.gin")
    if not is_source:
        yield from _spec_lines(report)
    yield from _found_lines(report, "problems")
    if model is not None and not report["problems"]:
        yield f"\nEvery record that was read matches {type(model).__name__}'s specs."
    if not needs_model:
        yield from next_lines(report)


def _found_lines(report: Mapping[str, Any], kind: str) -> Iterator[str]:
    if report[kind]:
        yield f"\n{kind.capitalize()}:"
        yield from (f"  {problem(found)}" for found in report[kind])


def next_lines(report: Mapping[str, Any], condition: str = "") -> Iterator[str]:
    if report["next"]:
        yield f"\nNext{condition}:\n  {report['next']}"


def _key_row(key: str, fields: Mapping[str, Any], report: Mapping[str, Any]) -> tuple[str, ...]:
    notes = [f"{fields['rate']:g} Hz"] if fields.get("rate") else []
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


def problem(found: Mapping[str, Any]) -> str:
    if not found["places"]:
        return str(found["message"])
    more = ["..."] if found["count"] > len(found["places"]) else []
    places = "".join(f"\n      {place}" for place in [*found["places"], *more])
    return f"{found['message']}\n    in {format_count(found['count'], 'record')}:{places}"
