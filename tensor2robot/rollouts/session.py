"""What the episodes of one run share: seeds, records, the video and the report."""

import contextlib
import logging
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tqdm

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ConfigError
from tensor2robot.policies import Policy, Transition
from tensor2robot.rollouts import reports
from tensor2robot.rollouts.environments import check_env, seed_env
from tensor2robot.rollouts.episode import run_episode, score
from tensor2robot.rollouts.video import Video

EVAL, COLLECT = "eval", "collect"

_log = logging.getLogger(__name__)


def check_counts(least: int, **counts: Any) -> None:
    """Raises unless each count is a whole number of at least `least`."""
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < least:
            raise ConfigError(f"{name}: expected {least} or more, found {count!r}")


class Session:
    """Runs episodes and keeps their scores. `run_env` describes the arguments."""

    def __init__(
        self,
        env: Any,
        policy: Any,
        *,
        explore_schedule: Any,
        root_dir: PathLike | None,
        task: int,
        global_step: int | None,
        tag: str,
        seed: int | None,
        num_videos: int,
    ) -> None:
        check_env(env)
        if policy is not None and (
            isinstance(policy, type) or not hasattr(policy, "sample_action")
        ):
            raise ConfigError(
                f"policy: expected a Policy, found {policy!r}. In gin, call it: @Name()"
            )
        check_counts(0, task=task, seed=seed or 0, num_videos=num_videos)
        self._env, self._policy, self._task, self._tag = env, policy, task, tag
        self._root = fs.normalize(root_dir) if root_dir else ""
        self._step = max(
            getattr(policy, "global_step", 0) if global_step is None else global_step, 0
        )
        schedule = getattr(explore_schedule, "value", explore_schedule)
        self._explore_prob = schedule(self._step) if callable(schedule) else schedule
        self._is_seeded = seed is not None
        self._seed = int(np.random.default_rng().integers(2**31)) if seed is None else seed
        # Evaluations meet the same scenes at every step; collections, and other workers, new ones.
        key = [self._seed, zlib.crc32(tag.encode()), task, 0 if tag == EVAL else self._step]
        self._seeds = np.random.default_rng(key)
        self._env_seed: int | None = self.next_seed()
        self._policy_seed = self.next_seed()
        self._video, self._videos_left = Video(env), num_videos if self._root else 0
        self._wants_video = self._videos_left > 0
        self._recorder: Any = None
        self._bar: Any = None
        self.episodes: list[dict[str, Any]] = []

    def next_seed(self) -> int:
        return int(self._seeds.integers(2**32))

    def record(
        self,
        record: bool | None,
        record_next: bool,
        t2r_model: Any,
        to_protos: Any,
        folder: str = "",
    ) -> None:
        """Sets up the records. Those that `to_protos` makes go in `folder`, under the root."""
        if (record or to_protos) and not self._root:
            raise ConfigError("Recording episodes needs a root_dir")
        if not (self._root and (self._tag == COLLECT or to_protos) if record is None else record):
            return
        from tensor2robot.rollouts.recording import EpisodeRecorder, TransitionRecorder

        if to_protos is None:
            self._recorder = EpisodeRecorder(
                self._root, self._env, t2r_model, self._policy, record_next
            )
        else:
            prefix = os.path.join(self._root, folder, f"gs{self._step}_t{self._task}")
            self._recorder = TransitionRecorder(prefix, to_protos)

    @contextlib.contextmanager
    def running(self, total: int) -> Iterator[None]:
        """Readies the policy and shows progress. What was recorded survives an error."""
        policy, space = self._policy, getattr(self._env, "action_space", None)
        with contextlib.ExitStack() as stack:
            if isinstance(policy, Policy):
                if policy.action_space is None:
                    policy.action_space = space
                    stack.callback(setattr, policy, "action_space", None)
                if self._is_seeded:
                    policy.seed(self._policy_seed)
                stack.callback(setattr, policy, "explore", policy.explore)
                policy.explore = policy.explore and self._tag != EVAL
            if self._is_seeded and self._env_seed is not None:
                seed_env(self._env, self._env_seed)
            if self._recorder:
                stack.callback(self._recorder.close)
            bar = tqdm.tqdm(desc=self._tag, total=total, unit="episode", disable=None, leave=False)
            self._bar = stack.enter_context(bar)
            yield

    def seed_env(self) -> None:
        """Seeds the environment now, rather than as the first episode starts."""
        self._env.reset(seed=self._env_seed)
        self._env_seed = None

    def episode(
        self, policy: Any, title: str | None, task: str = "", **notes: Any
    ) -> list[Transition]:
        """Runs, scores and records one episode. One with no title stays out of the video."""
        is_demo = bool(notes.get("is_demo"))
        watch = self._video.watch if title and self._videos_left else None
        seed, self._env_seed = self._env_seed, None
        transitions = run_episode(
            self._env, policy, seed, None if is_demo else self._explore_prob, watch
        )
        result = score(transitions)
        self.episodes.append({**({"task": task} if task else {}), **notes, **result})
        if title and watch:
            self._video.end_episode(title, result)
            self._videos_left -= 1
        if self._recorder and transitions:
            self._recorder.write(transitions, task, is_demo)
        self._bar.update()
        return transitions

    def end_task(self) -> None:
        if self._recorder:
            self._recorder.end_task()

    def report(self, metrics: Mapping[str, Any], write_tf_summary: bool) -> dict[str, Any]:
        """Returns the report, and writes it and the video if there is a root folder."""
        model_path = getattr(self._policy, "model_path", None)
        report = {
            "tag": self._tag,
            "global_step": int(self._step),
            "model_path": model_path,
            "seed": int(self._seed),
            "metrics": dict(metrics),
            "episodes": self.episodes,
        }
        if not self._root:
            return report
        stem = os.path.join(self._root, "reports", f"{self._tag}_gs{self._step}_t{self._task}")
        reports.write_report(f"{stem}.json", report)
        files = [f"{stem}.json"]
        if gif := self._video.encode():
            fs.write_bytes(f"{stem}.gif", gif)
            files.append(f"{stem}.gif")
        elif self._wants_video:
            _log.info("No GIF: it needs an rgb_array renderer, or a picture in the observation.")
        if write_tf_summary:
            reports.write_summaries(os.path.join(self._root, f"live_eval_{self._task}"), report)
        return report | {"files": files}
