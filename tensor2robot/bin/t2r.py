"""The `t2r` command."""

import argparse
import importlib
import io
import logging
import os
import re
import sys
from collections.abc import Sequence

import tensor2robot
from tensor2robot.errors import T2RError

# Each command's module, which has `add_arguments(parser)` and `run(args)`, and its help line.
COMMANDS = {
    "teach": ("teach", "make a task from a few demonstrations, or add to one"),
    "run": ("run", "run a packaged experiment from data to report, or list them"),
    "train": ("train", "train and evaluate a model"),
    "sweep": ("sweep", "train or run with every combination of settings and seeds"),
    "compare": ("compare", "put runs side by side in one table and one plot"),
    "collect": ("collect", "run a policy in an environment and record its episodes"),
    "eval": ("evaluate", "score a policy in an environment or on recorded tasks"),
    "export": ("export", "write a SavedModel, or a LiteRT or ONNX file"),
    "adapt": ("adapt", "adapt an export to recorded demonstrations and save the policy"),
    "inspect": ("inspect", "describe a data set, a run or an export"),
    "serve": ("serve", "answer robots' requests for actions over a WebSocket"),
    "import": ("import_data", "convert a data set to records"),
}
_NOT_ON_A_ROBOT = ("gin", "gymnasium", "keras", "matplotlib", "tensorflow", "tqdm")


def _create_parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="t2r", description="Train robot policies from specs.")
    parser.add_argument("--version", action="version", version=tensor2robot.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, text) in COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text[0].upper() + text[1:] + ".")
        if name in argv[:1]:
            module = importlib.import_module(f"tensor2robot.bin.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    return parser


def _explain(error: BaseException) -> str | None:
    """What to tell the user, if the error is theirs to mend rather than a bug."""
    text = str(error)
    is_unbound = isinstance(error, TypeError) and "No values supplied by Gin" in text
    if is_unbound and (macro := re.search(r"configurable 'macro' .* in scope '(.+)'", text)):
        return f"The gin macro %{macro[1]} is used, but nothing sets it. Add: {macro[1]} = ..."
    if is_unbound or "Required bindings for" in text:
        return text.split("\n  Gin had values bound")[0].split("\n  In call to")[0]
    if isinstance(error, ValueError) and text.startswith("No configurable matching reference"):
        return f"{text.splitlines()[0]} If it is yours, `import` its module in a gin file."
    if isinstance(error, ModuleNotFoundError) and error.name in _NOT_ON_A_ROBOT:
        return (
            f"This command needs {error.name}, which a robot's install leaves out. For the whole "
            "package, run this in the Tensor2Robot checkout: pip install ."
        )
    if isinstance(error, T2RError | OSError):
        return re.sub(r"\n\s*In call to configurable .*", "", text)
    return None


def run(argv: Sequence[str]) -> int:
    """Runs a command and returns its exit code. Set T2R_DEBUG=1 to see tracebacks."""
    args = _create_parser(argv).parse_args(argv)
    log, handler = logging.getLogger("tensor2robot"), logging.StreamHandler()
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        args.run_command(args)
    except KeyboardInterrupt:
        print("t2r: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As in `t2r compare runs | head`.
        return 141
    except Exception as error:
        message = _explain(error)
        if message is None or os.environ.get("T2R_DEBUG"):
            raise
        print(f"t2r: error: {message}", file=sys.stderr)
        return 1
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
    return 0


def main(*command: str) -> None:
    """Runs the process's command line, after `command`, and exits."""
    sys.path.append(os.getcwd())  # So that a gin file can import the user's model.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit its encoding.
    tensor2robot.configure_tensorflow()
    sys.exit(run([*command, *sys.argv[1:]]))


if __name__ == "__main__":
    main()
