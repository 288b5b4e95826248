"""`t2r import`: convert a data set to records."""

import argparse
import inspect
import logging
import shlex
from typing import Any

from tensor2robot._internal import fs
from tensor2robot.data.importers import registry
from tensor2robot.errors import ConfigError

_OPTION = "option."
_CHOICES = ("keys", "exclude", "task", "task_key", "split")
_STORING = ("size", "image_format", "jpeg_quality", "exact_floats", "pad", "turn")
_POSES = (
    "angles",
    "quaternions",
    "quaternion_order",
    "absolute",
    "rotation_vectors",
    "angle_unit",
    "linear",
)

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = sorted(registry.available())
    formats = parser.add_subparsers(
        title="formats",
        description="`t2r import FORMAT --help` lists a format's flags.",
        metavar="FORMAT",
        help=f"{', '.join(names)}, or MODULE:FUNCTION for an importer of your own",
        dest="format",
        required=True,
        parser_class=_FormatParser,
    )

    def offer(word: str) -> str:
        if word not in formats.choices and (word in names or ":" in word):
            formats.add_parser(word, importer=word)
        return word

    formats.type = offer  # argparse shows it each word before it looks among the choices.
    for name in names:
        offer(name)


class _FormatParser(argparse.ArgumentParser):
    """Imports its importer, to learn its flags, only once it is the one that was asked for."""

    def __init__(self, importer: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._importer = importer

    def parse_known_args(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            importer = registry.load(self._importer)
        except ConfigError as error:
            self.error(str(error))
        self.description = (inspect.getdoc(importer) or "").partition("\n\n")[0]
        source, *options = registry.options_of(importer)
        nargs: Any = "+" if source.is_list else None
        self.add_argument(
            "source", nargs=nargs, metavar="PATH", help=source.help.replace("%", "%%")
        )
        self.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
        own = self.add_argument_group("this format")
        _add_shared_flags(self)
        for option in options:
            if option.name not in (*_CHOICES, *_STORING):  # Then that flag's value goes to it.
                _add_option(own, option)
        return super().parse_known_args(*arguments, **keywords)


def run(args: argparse.Namespace) -> None:
    from tensor2robot.data.importers import import_episodes
    from tensor2robot.data.storage import format_count

    flags = vars(args)
    shared = {name: flags[name] for name in (*_CHOICES, *_STORING) if flags[name] is not None}
    options = {}
    for option in registry.options_of(registry.load(args.format))[1:]:
        if (value := shared.pop(option.name, flags.get(_OPTION + option.name))) is not None:
            options[option.name] = value
    poses = {name: flags[name] for name in _POSES if flags[name]}
    if args.next_action or args.delta_action:
        kind = "next" if args.next_action else "delta"
        shared["actions"] = {"key": args.next_action or args.delta_action, "kind": kind, **poses}
    elif poses:
        raise ConfigError(f"--{min(poses)} needs --next_action or --delta_action")
    if args.description:
        shared["description"] = fs.read_json(args.description, ConfigError)
    rename = dict(args.rename or ())
    count = import_episodes(
        args.format, args.source, args.out, options=options, rename=rename, **shared
    )
    noun = "image" if args.format == "images" else "episode"
    print(f"Wrote {format_count(count, noun)} to {args.out}")
    _log.info(f"Next: t2r inspect {shlex.quote(args.out)}")


def _add_option(group: Any, option: registry.Option) -> None:
    is_required = option.default is inspect.Parameter.empty
    how: dict[str, Any] = {"required": is_required, "dest": _OPTION + option.name}
    text = option.help
    if option.kind is bool:
        how |= {
            "action": argparse.BooleanOptionalAction,
            "default": None if is_required else option.default,
        }
    else:
        how |= {
            "type": option.kind,
            "choices": option.choices,
            "nargs": "+" if option.is_list else None,
        }
        if not option.choices:
            how["metavar"] = option.name.upper()
        if not is_required and option.default:
            text += f" (default: {option.default})"
    try:
        group.add_argument(f"--{option.name}", help=text.replace("%", "%%"), **how)
    except argparse.ArgumentError:
        raise SystemExit(f"t2r: error: --{option.name} is taken; rename that argument") from None


def _add_shared_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to take").add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add(
        "--keys",
        metavar="KEY",
        help="only these streams, groups or globs, and those renamed",
        **many,
    )
    add("--exclude", metavar="KEY", help="not these", **many)
    add("--rename", type=_pair, metavar="OLD=NEW", help="new names for streams or groups", **many)
    add("--task", metavar="TEXT", help="the task of every episode")
    add("--task_key", metavar="KEY", help="the stream whose first value is its episode's task")
    add("--split", metavar="NAME", help="only the episodes of this split")

    add = parser.add_argument_group("how to store it").add_argument
    add("--size", type=_size, metavar="HxW", help="resize pictures, to the likes of 28 or 96x128")
    add("--pad", action="store_true", help="resize with black bars, as openpi's resize_with_pad")
    add(
        "--turn", type=int, choices=[0, 90, 180, 270], help="degrees to turn pictures anticlockwise"
    )
    add("--image_format", choices=["jpeg", "png"], help="png loses nothing (default: jpeg)")
    add("--jpeg_quality", type=int, default=95, metavar="N", help="of frames (default: 95)")
    add("--exact_floats", action="store_true", help="make no float a float32 or a pixel")
    add("--description", metavar="FILE.json", help="what streams mean: fps, columns and parts")

    group = parser.add_argument_group("actions from poses, whose columns count from 0")
    add = group.add_mutually_exclusive_group().add_argument
    add("--next_action", metavar="KEY", help="the action is this stream's next value")
    add("--delta_action", metavar="KEY", help="the action is the change in this stream")
    add, many = group.add_argument, many | {"type": int, "metavar": "N"}
    add("--angles", help="the columns that are angles", **many)
    add("--rotation_vectors", help="the first column of each axis times its angle", **many)
    add("--angle_unit", choices=["rad", "deg"], help="of both (default: rad, within one turn)")
    add("--quaternions", help="the first column of each quaternion", **many)
    add("--quaternion_order", choices=["xyzw", "wxyz"])
    add("--absolute", help="the columns that take their next value in a delta too", **many)
    add("--linear", help="the columns that are no rotation, though they jump like one", **many)


def _pair(text: str) -> tuple[str, str]:
    old, _, new = (part.strip() for part in text.rpartition("="))
    if not old or not new:
        raise argparse.ArgumentTypeError(f"expected OLD=NEW, found {text!r}")
    return old, new


def _size(text: str) -> list[int]:
    sides = text.lower().replace("×", "x").replace(",", "x").split("x")
    if not all(side.strip().isdecimal() for side in sides):
        raise argparse.ArgumentTypeError(f"expected SIDE or HEIGHTxWIDTH, found {text!r}")
    return [int(side) for side in sides]
