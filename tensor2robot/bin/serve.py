"""Serve an export or a saved task to robots over a WebSocket."""

import argparse
import signal
import threading

from tensor2robot.errors import ConfigError

_OPTIONS = (
    "host",
    "port",
    "key",
    "allow_open",
    "max_novelty",
    "output_key",
    "max_message_mb",
    "max_task_mb",
    "max_clients",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "export", metavar="EXPORT", help="an export or a saved task; new versions are followed"
    )
    parser.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, help="0 picks a free one (default: 8000)")
    parser.add_argument(
        "--key", help="what clients must send (default: $T2R_API_KEY, which `ps` does not show)"
    )
    parser.add_argument(
        "--allow_open", action="store_true", help="listen beyond loopback with no key"
    )
    parser.add_argument(
        "--poll_secs", type=float, default=1.0, help="how often to look for a new version"
    )
    parser.add_argument(
        "--timeout", type=float, default=0, help="how many seconds to wait for a first version"
    )
    group = parser.add_argument_group("for openpi's clients")
    group.add_argument(
        "--output_key", nargs="+", metavar="KEY", help="the predictions to join as `actions`"
    )
    group.add_argument(
        "--max_novelty", type=float, help="hold still or refuse above this (default: 1; inf: never)"
    )
    group.add_argument(
        "--rename",
        action="extend",
        nargs="+",
        default=[],
        metavar="ROBOT=MODEL",
        help="an observation's key, and the model's name for it",
    )
    group = parser.add_argument_group("limits")
    group.add_argument("--max_message_mb", type=float, help="of one message (default: 64)")
    group.add_argument(
        "--max_task_mb", type=float, help="of one client's demonstrations (default: 1024)"
    )
    group.add_argument("--max_clients", type=int, help="connections at once (default: 256)")


def run(args: argparse.Namespace) -> None:
    from tensor2robot.predictors import load_predictor
    from tensor2robot.serving import PolicyServer

    if bad := [pair for pair in args.rename if "=" not in pair]:
        raise ConfigError(f"--rename: expected ROBOT=MODEL, found {bad[0]!r}")
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    options["rename"] = dict(pair.split("=", 1) for pair in args.rename)
    predictor = load_predictor(
        args.export, follow=True, poll_secs=args.poll_secs, timeout=args.timeout
    )
    with predictor, PolicyServer(predictor, **options) as server:
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        served = f"{predictor.model_path} (step {predictor.global_step})"
        print(f"Serving {served} at {server.url}", flush=True)
        stop.wait()
