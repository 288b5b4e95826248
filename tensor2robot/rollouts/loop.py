"""Collecting and evaluating beside a trainer."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import gin

from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ConfigError, ExportError
from tensor2robot.rollouts.reports import describe_metrics
from tensor2robot.rollouts.running import run_env, run_meta_env
from tensor2robot.rollouts.session import COLLECT, EVAL

NUM_VIDEOS = 4

_log = logging.getLogger(__name__)


@gin.configurable
def collect_eval_loop(
    collect_env: Any = None,
    eval_env: Any = None,
    policy_class: Callable[[], Any] | None = None,
    num_collect: int = 2000,
    num_eval: int = 100,
    run_agent_fn: Callable[..., Any] | None = None,
    root_dir: PathLike = "",
    continuous: bool = False,
    min_collect_eval_step: int = 0,
    max_steps: int | None = None,
    record_eval_env_video: bool = False,
    init_with_random_variables: bool = False,
    *,
    poll_secs: float = 10,
    timeout_secs: float | None = None,
) -> int:
    """Collects and evaluates with the newest policy, once or for each newer one.

    Args:
      collect_env: Its episodes go to `<root_dir>/policy_collect`. None: collect nothing.
      eval_env: Its reports go to `<root_dir>/eval`. None: evaluate nothing.
      policy_class: Returns the policy, whose predictor may watch a folder that is still empty.
      num_collect: Episodes to collect with each policy.
      num_eval: Episodes to evaluate each on.
      run_agent_fn: Takes the environment, `policy`, `num_episodes`, `root_dir`, `global_step` and
        `tag`. None: `run_meta_env` for a policy that adapts, or else `run_env`.
      root_dir: For all that is written.
      continuous: Whether to wait for newer policies, rather than stop after one.
      min_collect_eval_step: Policies from before this training step are passed over.
      max_steps: Stop after a policy of this step or later. None: never.
      record_eval_env_video: Whether each evaluation leaves a GIF.
      init_with_random_variables: Whether to use untrained weights while there are no others. It
        needs a `CheckpointPredictor`, whose `timeout` of 0 keeps it from waiting for them.
      poll_secs: How often to look for a newer policy.
      timeout_secs: How long to wait for one. None: for ever.

    Returns:
      The training step of the last policy that was run.

    Raises:
      ConfigError: If there is no folder, no policy or nothing to run.
      ExportError: If no policy at all came within `timeout_secs`.
    """
    stages = [
        stage
        for stage in [
            (collect_env, num_collect, "policy_collect", COLLECT),
            (eval_env, num_eval, "eval", EVAL),
        ]
        if stage[0] is not None and stage[1]
    ]
    if not stages or not callable(policy_class) or not root_dir:
        raise ConfigError(
            "collect_eval_loop needs a root_dir, a policy_class (in gin, @Name with no brackets), "
            "and a collect_env or an eval_env with episodes to run"
        )
    policy = policy_class()
    run = run_agent_fn or (run_meta_env if hasattr(policy, "adapt") else run_env)
    last = None
    while True:
        least = min_collect_eval_step if last is None else last + 1
        if not _wait(policy, least, init_with_random_variables, poll_secs, timeout_secs):
            if last is None:
                raise ExportError(
                    f"Expected a policy of step {least} or later, found none in {timeout_secs} s. "
                    "Check the predictor's folder."
                )
            _log.info("Stopping: no policy after step %d came in %g s.", last, timeout_secs)
            return last
        last = int(policy.global_step)
        for env, count, folder, tag in stages:
            video = {"num_videos": NUM_VIDEOS} if record_eval_env_video and tag == EVAL else {}
            path = os.path.join(root_dir, folder)
            report = run(
                env,
                policy=policy,
                num_episodes=count,
                root_dir=path,
                global_step=last,
                tag=tag,
                **video,
            )
            metrics = report.get("metrics", {}) if isinstance(report, Mapping) else {}
            _log.info("Step %d, %s. %s", last, tag, "; ".join(describe_metrics(metrics)))
        if not continuous or (max_steps is not None and last >= max_steps):
            return last


def _wait(
    policy: Any, step: int, may_be_random: bool, poll_secs: float, timeout_secs: float | None
) -> bool:
    """Restores until the policy is of `step` or later, and returns whether it came to be."""
    start, has_told = time.monotonic(), False
    while True:
        policy.restore()  # If the newest version is broken, an older one may still be new to us.
        if policy.global_step < 0 and may_be_random:
            policy.init_randomly()
        if policy.global_step >= max(step, 0):
            return True
        left = poll_secs if timeout_secs is None else start + timeout_secs - time.monotonic()
        if left <= 0:
            return False
        if not has_told:
            _log.info("Waiting for a policy of step %d or later.", step)
            has_told = True
        time.sleep(min(poll_secs, left))
