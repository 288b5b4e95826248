"""`lerobot-rollout --strategy.type=t2r`: the policy asks, a person shows, and it goes on."""

import logging
import math
import queue
import time
from typing import Any

import numpy as np
from lerobot.common import control_utils
from lerobot.rollout import RolloutContext, RolloutStrategy
from lerobot.rollout.strategies.core import send_next_action
from lerobot.utils.cycle_timer import CycleTimer
from lerobot.utils.keyboard_input import create_key_listener
from lerobot.utils.utils import log_say

from lerobot_policy_t2r.modeling_t2r import T2RPolicy
from tensor2robot.errors import ConfigError

_KEYS = "space: stop, take over, hand back; enter: go on; backspace: undo; esc: end"
_log = logging.getLogger(__name__)


class Handover(RolloutStrategy):
    """The robot is "acting", "waiting" at its last target for the person, or "driven" by them."""

    _listener: Any = None

    def setup(self, ctx: RolloutContext) -> None:
        policy = ctx.policy.policy
        if not isinstance(policy, T2RPolicy) or policy.path is None:
            raise ConfigError(
                "--strategy.type=t2r saves each correction in the task's file. Give it a "
                "--policy.path from `t2r teach --lerobot`, and no server."
            )
        super().setup(ctx)
        self._ctx, self._path, self._keys = ctx, policy.path, queue.SimpleQueue[str]()
        self._robot, self._teleop = ctx.hardware.robot_wrapper, self._require_teleop(ctx.hardware)
        self._has_motors = control_utils.teleop_supports_feedback(self._teleop)
        self._policy = policy.take_corrections(lambda *_: self._shown)
        self._saved, self._phase = self._policy.predictor, "acting"
        self._shown: np.ndarray | None = None
        self._sent: dict[str, float] = {}
        self._listener = create_key_listener(self._keys.put, controls_help=_KEYS)
        if self._listener is None:
            raise ConfigError("--strategy.type=t2r needs a keyboard. Run it in a terminal.")

    def run(self, ctx: RolloutContext) -> None:
        cfg, interpolator = ctx.runtime.cfg, self._require_interpolator()
        timer = CycleTimer(cfg.fps, interpolator.multiplier, records_data=False)
        end = time.perf_counter() + (cfg.duration or math.inf)
        self._require_engine().resume()
        while not ctx.runtime.shutdown_event.is_set() and time.perf_counter() < end:
            self._tick(timer, new_cycle=interpolator.needs_new_action())
            if not self._keys.empty():
                self._press(self._keys.get())
                interpolator.reset()  # Or it would start from where the arm once was.
                timer.restart()
            if self._phase != "waiting":
                self._step(timer)
            timer.wait()

    def teardown(self, ctx: RolloutContext) -> None:
        try:
            if self._listener is not None:
                self._listener.stop()
                self._learn()
        finally:
            self._teardown_hardware(ctx.hardware, ctx.runtime.cfg.return_to_initial_position)

    def _step(self, timer: CycleTimer) -> None:
        ctx, raw = self._ctx, self._robot.get_observation()
        if self._phase == "driven":
            shown = self._read_teleop(raw)
            self._shown = np.array([shown[key] for key in ctx.data.ordered_action_keys], np.float32)
        seen = self._process_observation_and_notify(ctx.processors, raw)
        if step := send_next_action(seen, raw, ctx, self._require_interpolator(), timer):
            self._sent = step["action"]
            self._log_telemetry(seen, step, ctx.runtime)
        if self._phase == "acting" and self._policy.status == "unsure":
            self._wait("I am unsure. Press space, and show me.")

    def _press(self, key: str) -> None:
        if key == "esc":
            self._ctx.runtime.shutdown_event.set()
        elif key == "space" and self._phase == "acting":
            self._wait("Stopped. Press space, and show me.")
        elif key == "space" and self._phase == "waiting":
            self._let_drive()
        elif key in ("space", "enter") and self._phase != "acting":
            if self._has_motors:  # Or the leader would fall when the person lets go.
                self._teleop.enable_torque()
            self._learn()
            self._phase = "acting"
        elif key == "backspace":
            try:
                self._policy.undo()
            except ConfigError as error:
                _log.warning("%s", error)
            else:
                self._learn()
                self._wait("Forgotten.")

    def _wait(self, words: str) -> None:
        self._phase = "waiting"
        log_say(words, self._ctx.runtime.cfg.play_sounds)
        if self._has_motors and self._sent:
            control_utils.teleop_smooth_move_to(self._teleop, self._sent)

    def _let_drive(self) -> None:
        """The two arms must agree first, or the robot would jump."""
        if self._has_motors:
            self._teleop.disable_torque()
        elif self._sent:
            shown = self._read_teleop(self._robot.get_observation())
            control_utils.follower_smooth_move_to(self._robot, self._sent, shown)
        self._phase = "driven"

    def _read_teleop(self, observation: dict[str, Any]) -> dict[str, float]:
        return self._ctx.processors.teleop_action_processor(
            (self._teleop.get_action(), observation)
        )

    def _learn(self) -> None:
        """Adds what the person has shown, and keeps the task's file up to date."""
        self._shown = None
        self._policy.learn()
        self._policy.drop_plan()
        if (task := self._policy.acting_predictor) is not self._saved:
            task.save(self._path, keep_demonstrations=True)
            self._saved = task
            _log.info("%s has %d demonstrations.", self._path, len(task.demonstrations))
