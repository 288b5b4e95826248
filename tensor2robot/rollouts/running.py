"""Running a policy for many episodes, or on many tasks."""

import inspect
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gin
import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ConfigError
from tensor2robot.policies import RandomPolicy, Transition
from tensor2robot.policies.policy import needs_task
from tensor2robot.rollouts.environments import DemonstrationPolicy, method_of
from tensor2robot.rollouts.reports import summarize, summarize_rate
from tensor2robot.rollouts.session import Session, check_counts

ToProtos = Callable[[list[Transition]], Iterable[Any]]


@gin.configurable
def run_env(
    env: Any,
    policy: Any = None,
    explore_schedule: Any = None,
    episode_to_transitions_fn: ToProtos | None = None,
    root_dir: PathLike | None = None,
    task: int = 0,
    global_step: int | None = None,
    num_episodes: int = 100,
    tag: str = "collect",
    *,
    write_tf_summary: bool = False,
    t2r_model: Any = None,
    record: bool | None = None,
    num_videos: int = 0,
    seed: int | None = None,
    record_next: bool = True,
) -> dict[str, Any]:
    """Runs episodes, and returns a report with each one's scores and their `metrics`.

    The metrics are `reward`, `length` and, if the environment's `info` has `success` or
    `is_success`, the share of episodes in which that was ever true.

    Args:
      policy: None: `RandomPolicy`.
      explore_schedule: The chance of a random action at each step: a number, a function of the
        training step, or an object whose `value` is one.
      episode_to_transitions_fn: Turns an episode's transitions into protos, to be written under
        `<root_dir>/policy_<tag>` in place of the usual episodes.
      root_dir: Gets the episodes, and `reports/` for the report and the GIF. None: write nothing.
      task: This worker's number, which keeps its files and its seeds apart from others'.
      global_step: The training step to report. None: the policy's.
      num_episodes: How many to run.
      tag: Names the run. Under "eval" the policy does not explore.
      write_tf_summary: Whether to write the means for TensorBoard, in `live_eval_<task>/`.
      t2r_model: Whose specs the records follow. None: those of the policy's predictor, if any.
      record: Whether to write the episodes. None: if `tag` is "collect".
      num_videos: How many of the first episodes the GIF shows.
      seed: Seeds the environment and the policy. Collections differ from step to step, and from
        evaluations, which all start alike. An environment that ignores it gets a warning.
      record_next: Whether each recorded step also holds the observation after it, under `next/`.

    Raises:
      ConfigError: If an argument is unusable, or the environment is not Gymnasium's kind.
      SpecError: If the environment does not suit the model.
    """
    check_counts(1, num_episodes=num_episodes)
    policy = RandomPolicy() if policy is None else policy
    session = Session(
        env,
        policy,
        explore_schedule=explore_schedule,
        root_dir=root_dir,
        task=task,
        global_step=global_step,
        tag=tag,
        seed=seed,
        num_videos=num_videos,
    )
    session.record(record, record_next, t2r_model, episode_to_transitions_fn, f"policy_{tag}")
    notes: dict[str, Any] = {"is_demo": True} if isinstance(policy, DemonstrationPolicy) else {}
    with session.running(num_episodes):
        for number in range(num_episodes):
            session.episode(policy, f"episode {number}", **notes)
    metrics = _metrics([[episode] for episode in session.episodes], _has_success(session))
    return session.report(metrics, write_tf_summary)


@gin.configurable
def run_meta_env(
    env: Any,
    policy: Any = None,
    explore_schedule: Any = None,
    episode_to_transitions_fn: ToProtos | None = None,
    root_dir: PathLike | None = None,
    task: int = 0,
    global_step: int | None = None,
    num_episodes: int | None = None,
    num_tasks: int = 10,
    num_adaptations_per_task: int = 2,
    num_episodes_per_adaptation: int = 1,
    num_demos: int = 1,
    tag: str = "collect",
    write_tf_summary: bool = False,
    *,
    t2r_model: Any = None,
    record: bool | None = None,
    num_videos: int = 0,
    seed: int | None = None,
    record_next: bool = True,
) -> dict[str, Any]:
    """On each of several tasks, adapts a policy on demonstrations and runs rounds of episodes.

    Before each later round the policy adapts anew on all the task's episodes so far. Round i has
    the metrics `step_<i>_reward`, `_length`, `_success` and, over the round before, `_improvement`.
    The demonstrations have `demo_...`. Intervals are over tasks. Beside a policy's episodes, the
    GIF shows only the first demonstration of each task. The report, and the other arguments, are
    as in `run_env`.

    Args:
      env: Has `reset_task()` or `reset_task(seed)`, which may return the task's name. It gives
        demonstrations if it has `get_demonstration()`, or episodes in a dict `task_data` under
        keys that start with `condition_ep`.
      policy: One without `adapt` runs unchanged. None: only demonstrations are run.
      episode_to_transitions_fn: As in `run_env`. Each task's protos get one file in `root_dir`.
      num_episodes: Not used. It is here so that `collect_eval_loop` can call either function.
      num_tasks: How many tasks.
      num_adaptations_per_task: How many rounds.
      num_episodes_per_adaptation: How many episodes in each.
      num_demos: How many demonstrations of each task.
      seed: As in `run_env`. It also decides the tasks.

    Raises:
      ConfigError: If the environment has no tasks, or there is nothing to run.
    """
    check_counts(1, num_tasks=num_tasks, num_episodes_per_adaptation=num_episodes_per_adaptation)
    check_counts(0, num_demos=num_demos, num_adaptations_per_task=num_adaptations_per_task)
    session = Session(
        env,
        policy,
        explore_schedule=explore_schedule,
        root_dir=root_dir,
        task=task,
        global_step=global_step,
        tag=tag,
        seed=seed,
        num_videos=num_videos,
    )
    if (reset_task := method_of(env, "reset_task")) is None:
        raise ConfigError(
            f"{env} has no reset_task(), so it has one task. Use run_env, or no task flags, with a "
            "policy that is adapted already: see `t2r adapt`."
        )
    has_expert = num_demos and method_of(env, "get_demonstration")
    num_shown = num_demos if has_expert else 0
    num_rounds = 0 if policy is None else num_adaptations_per_task
    if not num_shown and not num_rounds:
        raise ConfigError("run_meta_env has nothing to run: it needs a policy, or demonstrations")
    session.record(record, record_next, t2r_model, episode_to_transitions_fn)
    by_task = []
    with session.running(num_tasks * (num_shown + num_rounds * num_episodes_per_adaptation)):
        session.seed_env()
        for number in range(num_tasks):
            name, first = _next_task(reset_task, session), len(session.episodes)
            if hasattr(policy, "reset_task"):
                policy.reset_task()
            episodes = [] if has_expert else _stored_demonstrations(env)[:num_demos]
            for index in range(num_shown):
                expert = DemonstrationPolicy(env)
                # More than one would crowd the policy out of the video.
                title = None if index and num_rounds else f"task {number}, demonstration"
                episodes.append(session.episode(expert, title, name, is_demo=True))
            for step in range(num_rounds):
                known = [episode for episode in episodes if episode]
                if hasattr(policy, "adapt") and (known or _needs_task(policy)):
                    policy.adapt(known)  # With none, it acts as the model does unadapted.
                for _ in range(num_episodes_per_adaptation):
                    title = f"task {number}, policy's round {step}"
                    episodes.append(session.episode(policy, title, name, step=step))
            session.end_task()
            by_task.append(session.episodes[first:])
    return session.report(_round_metrics(by_task, _has_success(session)), write_tf_summary)


def _needs_task(policy: Any) -> bool:
    predictor = getattr(policy, "predictor", None)
    return predictor is not None and needs_task(predictor)


def _next_task(reset_task: Callable[..., Any], session: Session) -> str:
    """Moves to a new task and names it, so that no other task in the records has that name."""
    if "seed" in inspect.signature(reset_task).parameters:
        seed = session.next_seed()
        name, fallback = reset_task(seed=seed), f"{seed:08x}{session.next_seed():08x}"
    else:
        name, fallback = reset_task(), uuid.uuid4().hex[:16]
    return name if isinstance(name, str) and name else f"task-{fallback}"


def _stored_demonstrations(env: Any) -> list[Any]:
    stored = method_of(env, "task_data") or {}
    return [episode for key, episode in stored.items() if key.startswith("condition_ep")]


def _has_success(session: Session) -> bool:
    return any("success" in episode for episode in session.episodes)


def _means(groups: Sequence[Sequence[Mapping[str, Any]]], key: str) -> np.ndarray:
    return np.array([np.mean([episode.get(key, 0) for episode in group]) for group in groups])


def _metrics(groups: Sequence[Sequence[Mapping[str, Any]]], has_success: bool) -> dict[str, Any]:
    """Episodes of one group are not independent, so each group counts once."""
    metrics = {key: summarize(_means(groups, key)) for key in ("reward", "length")}
    if has_success:
        metrics["success"] = summarize_rate(_means(groups, "success").mean(), len(groups))
    if _means(groups, "stopped").any():
        metrics["stopped"] = summarize_rate(_means(groups, "stopped").mean(), len(groups))
    return metrics


def _round_metrics(by_task: list[list[dict[str, Any]]], has_success: bool) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    rewards = {}
    for step in dict.fromkeys(episode.get("step") for episode in by_task[0]):
        groups = [[e for e in episodes if e.get("step") == step] for episodes in by_task]
        found, rewards[step] = _metrics(groups, has_success), _means(groups, "reward")
        if step:
            found["improvement"] = summarize(rewards[step] - rewards[step - 1])
        prefix = "demo" if step is None else f"step_{step}"
        metrics |= {f"{prefix}_{name}": summary for name, summary in found.items()}
    return metrics
