"""`t2r import`: convert a data set to records."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_subparsers(title="formats", dest="format", required=True)
    lerobot = formats.add_parser("lerobot", help="a LeRobot folder (v2.0, v2.1 or v3.0)")
    lerobot.add_argument("source", help="the folder that holds meta/ and data/")
    lerobot.add_argument("--jpeg_quality", type=int, default=95, help="of frames (default: 95)")
    images = formats.add_parser("images", help="a folder or archive with a folder for each class")
    images.add_argument("source", nargs="+", help="folders, or zip or tar archives")
    images.add_argument("--mode", choices=["L", "RGB"], help="grey or colour (default: as found)")
    images.add_argument("--skip_bad_images", action="store_true", help="leave out damaged files")
    for command in (lerobot, images):
        command.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
        command.add_argument(
            "--size",
            type=_size,
            metavar="HxW",
            help="resize pictures, to the likes of 28 or 96x128",
        )


def _size(text: str) -> list[int]:
    sides = text.lower().replace("×", "x").replace(",", "x").split("x")
    if not all(side.strip().isdecimal() for side in sides):
        raise argparse.ArgumentTypeError(f"expected SIDE or HEIGHTxWIDTH, found {text!r}")
    return [int(side) for side in sides]


def run(args: argparse.Namespace) -> None:
    from tensor2robot import data

    if args.format == "lerobot":
        count = data.import_lerobot(args.source, args.out, args.size, args.jpeg_quality)
    else:
        count = data.import_images(
            args.source, args.out, args.size, args.mode, args.skip_bad_images
        )
    noun = "episode" if args.format == "lerobot" else "image"
    print(f"Wrote {count:,} {noun}{'s' * (count != 1)} to {args.out}")
