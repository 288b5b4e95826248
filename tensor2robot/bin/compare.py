"""`t2r compare`: runs side by side, in one table and one plot."""

import argparse
import logging

from tensor2robot._internal import fs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="DIR",
        help="folders of `t2r sweep`, `t2r run` or training, or folders of those; the first is the "
        "baseline",
    )
    parser.add_argument(
        "--metrics",
        nargs="+",
        default=[],
        metavar="NAME",
        help="names, or patterns such as 'success_*'; default: all",
    )
    parser.add_argument(
        "--against",
        metavar="METRIC",
        help="take differences from this metric of the same run, such as a control's",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="for comparison.png and comparison.json; default: DIR if there is one, else here",
    )


def run(args: argparse.Namespace) -> None:
    from tensor2robot.sweeps import comparison, display, results

    found = results.find_results(args.folders)
    for result in found:
        if not result.metrics:
            logging.getLogger("tensor2robot").warning(
                "Left out, with no metrics: %s", result.folder
            )
    metrics = [name for text in args.metrics for name in text.split(",") if name]
    rows = comparison.compare([result for result in found if result.metrics], metrics, args.against)
    out = fs.normalize(args.out or (args.folders[0] if len(args.folders) == 1 else "."))
    try:
        plot = display.save(rows, args.against, out)
    finally:  # A folder that cannot be written does not cost the table.
        print(display.table(rows, args.against))
    print(f"\nThe plot is {plot}")
