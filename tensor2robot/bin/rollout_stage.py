"""What `t2r collect` and `t2r eval` share: a stage of `collect_eval_loop`, with flags over gin."""

import argparse
import copy
import importlib
import inspect
import logging
import os
import secrets
from collections.abc import Callable
from typing import Any

from tensor2robot.config import add_gin_arguments, parse_gin_config
from tensor2robot.errors import ConfigError

ENV_FLAGS = ("env", "policy", "output_key", "num_episodes", "num_tasks", "num_videos")

_log = logging.getLogger("tensor2robot")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "export",
        metavar="EXPORT",
        nargs="?",
        help="the policy: an export, a saved task or a ws:// URL",
    )
    add_gin_arguments(parser)
    parser.add_argument(
        "--num_demos",
        type=int,
        nargs="+",
        metavar="N",
        help="demonstrations of each task; several numbers are tried in turn",
    )
    parser.add_argument("--seed", type=int, help="fixes the scenes and every random draw")
    group = parser.add_argument_group("in an environment")
    group.add_argument("--env", help="a Gymnasium id or module:Class, in place of the config's")
    group.add_argument(
        "--policy",
        choices=("demo", "random"),
        help="in place of EXPORT: the environment's get_demonstration(), or random actions",
    )
    group.add_argument(
        "--output_key",
        nargs="+",
        metavar="KEY",
        help="the predictions that make up the action, in the environment's order",
    )
    group.add_argument(
        "--num_episodes", type=int, help="in all, or of each task (default: 100, or 1)"
    )
    group.add_argument(
        "--num_tasks", type=int, help="how many times to call the environment's reset_task()"
    )
    group.add_argument(
        "--num_videos", type=int, help="how many episodes the GIF shows (default: 4)"
    )


def read_config(args: argparse.Namespace) -> None:
    """Reads gin's files and bindings. With none, TensorFlow is not loaded for their sake."""
    if args.gin_configs or args.gin_bindings:
        parse_gin_config(args.gin_configs, args.gin_bindings)


def bound(name: str) -> Any:
    """The value that gin has for a parameter, or None."""
    import gin

    try:
        value = gin.query_parameter(name)
    except ValueError:
        return None
    return copy.deepcopy(value)  # This is how gin evaluates references and macros.


def run_stage(args: argparse.Namespace, tag: str) -> None:
    """Runs and prints one collection or evaluation, or one for each of `--num_demos`."""
    from tensor2robot.rollouts.reports import describe_metrics

    root = args.out
    if not root and (loop_root := bound("collect_eval_loop.root_dir")):
        root = os.path.join(loop_root, "eval" if tag == "eval" else "policy_collect")
    if not root and tag == "collect":
        raise ConfigError("Expected --out, the folder for the episodes")
    env = _environment(args, tag)
    try:
        policy = _policy(args, env)
        run, policy, runs = _plan(args, tag, policy)
        for title, options in runs.items():
            folder = os.path.join(root, title) if root and len(runs) > 1 else root
            report = run(env, policy=policy, root_dir=folder, tag=tag, **options) or {}
            if len(runs) > 1:
                print(f"With {options['num_demos']} demonstrations:")
            for line in describe_metrics(report.get("metrics", {})):
                print(line)
            if tag == "collect" and report:
                print(f"Recorded {len(report['episodes'])} episodes in {folder}")
            for file in report.get("files", ()):
                print(f"Wrote {file}")
    finally:
        getattr(env, "close", lambda: None)()


def _environment(args: argparse.Namespace, tag: str) -> Any:
    import gin

    from tensor2robot.rollouts import make_env

    if args.env:
        return make_env(args.env)
    if (env := bound(f"collect_eval_loop.{tag}_env")) is not None:
        return env
    if "env" in gin.get_bindings(make_env, resolve_references=False):
        return make_env()
    data = ", or --data for recorded tasks" if tag == "eval" else ""
    raise ConfigError(f"Expected --env, or collect_eval_loop.{tag}_env in gin{data}")


def _policy(args: argparse.Namespace, env: Any) -> Any:
    from tensor2robot.policies import RandomPolicy
    from tensor2robot.predictors import load_predictor
    from tensor2robot.rollouts import DemonstrationPolicy

    if args.output_key and not args.export:
        raise ConfigError("--output_key needs EXPORT. For a policy in gin, bind its output_key.")
    if args.policy:
        if args.export:
            raise ConfigError(f"Expected EXPORT or --policy, found both: {args.export}")
        return DemonstrationPolicy(env) if args.policy == "demo" else RandomPolicy()
    create = bound("collect_eval_loop.policy_class")
    if args.export:
        predictor = load_predictor(args.export)
        keys = args.output_key
        told = {"output_key": keys if keys[1:] else keys[0]} if keys else {}
        policy = (create or _policy_class(predictor))(predictor=predictor, **told)
    elif create is None:
        raise ConfigError(
            "Expected a policy: EXPORT, --policy, or collect_eval_loop.policy_class in gin"
        )
    else:
        policy = create()
        if policy.global_step < 0 and not policy.restore() and policy.global_step < 0:
            raise ConfigError("The policy's predictor found nothing to load. Check its folder.")
    if policy.model_path:
        _log.info("%s: %s (step %d)", type(policy).__name__, policy.model_path, policy.global_step)
    return policy


def _policy_class(predictor: Any) -> Callable[..., Any]:
    """The policy that suits an export, by its features."""
    from tensor2robot import policies
    from tensor2robot.policies.cem import HIDDEN_STATE
    from tensor2robot.policies.mapping import is_action
    from tensor2robot.policies.policy import needs_task
    from tensor2robot.specs.keys import INFERENCE_FEATURES

    keys = [key.removeprefix(f"{INFERENCE_FEATURES}/") for key in predictor.feature_specs]
    is_critic = any(map(is_action, keys))
    if needs_task(predictor):
        meta_policies = importlib.import_module("tensor2robot.meta_learning.policies")
        return meta_policies.MAMLCEMPolicy if is_critic else meta_policies.MAMLRegressionPolicy
    if is_critic:
        is_recurrent = any(key.endswith(HIDDEN_STATE) for key in keys)
        return policies.LSTMCEMPolicy if is_recurrent else policies.CEMPolicy
    return policies.RegressionPolicy


def _plan(
    args: argparse.Namespace, tag: str, policy: Any
) -> tuple[Callable[..., Any], Any, dict[str, dict[str, Any]]]:
    """Returns the function to run, the policy to give it, and each run's other arguments."""
    import gin

    from tensor2robot.rollouts import DemonstrationPolicy, run_env, run_meta_env
    from tensor2robot.rollouts.loop import NUM_VIDEOS

    has_tasks = args.num_tasks is not None or args.num_demos or hasattr(policy, "adapt")
    run = bound("collect_eval_loop.run_agent_fn") or (run_meta_env if has_tasks else run_env)
    by_task = has_tasks or inspect.unwrap(run) is inspect.unwrap(run_meta_env)
    flags = {"seed": args.seed, "num_videos": args.num_videos}
    defaults: dict[str, Any] = {"num_videos": NUM_VIDEOS}
    if not by_task:
        count = args.num_episodes
        flags["num_episodes"] = bound(f"collect_eval_loop.num_{tag}") if count is None else count
    elif isinstance(policy, DemonstrationPolicy):
        policy, flags["num_tasks"], flags["num_demos"] = None, args.num_tasks, args.num_episodes
    else:
        flags["num_tasks"], flags["num_episodes_per_adaptation"] = args.num_tasks, args.num_episodes
        defaults |= {"num_adaptations_per_task": 1, "num_demos": int(hasattr(policy, "adapt"))}
    accepted = inspect.signature(run).parameters
    in_gin = gin.get_bindings(run_meta_env if by_task else run_env, resolve_references=False)
    options = {k: v for k, v in defaults.items() if k in accepted and k not in in_gin}
    options |= {key: value for key, value in flags.items() if value is not None}
    if not args.num_demos:
        return run, policy, {"": options}
    if len(args.num_demos) > 1 and "seed" not in options and "seed" not in in_gin:
        options["seed"] = secrets.randbelow(2**31)  # So that every count meets the same tasks.
    return run, policy, {f"demos_{n}": options | {"num_demos": n} for n in args.num_demos}
