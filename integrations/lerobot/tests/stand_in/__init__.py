"""A two-joint arm whose wrist camera sees a ball, and a leader that knows where the ball is."""

import dataclasses
import types

import numpy as np
from lerobot.robots import Robot, RobotConfig
from lerobot.teleoperators import Teleoperator, TeleoperatorConfig

HOME = np.array([30.0, -40.0])  # In degrees. A target of zero would be a long move.
world = types.SimpleNamespace(ball=HOME, joints=HOME, sent=[], is_covered=False)


class Device:
    is_connected, is_calibrated = False, True

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def calibrate(self):
        pass

    def configure(self):
        pass


@RobotConfig.register_subclass("stand_in")
@dataclasses.dataclass
class ArmConfig(RobotConfig):
    joints: tuple[str, str] = ("pan", "lift")
    camera: str = "wrist"


class Arm(Device, Robot):
    config_class, name = ArmConfig, "stand_in"

    def __init__(self, config):
        super().__init__(config)
        self.config, self.cameras = config, {}
        self.columns = {f"{name}.pos": int(name == "lift") for name in config.joints}
        world.joints, world.sent = HOME, []

    @property
    def action_features(self):
        return dict.fromkeys(self.columns, float)

    @property
    def observation_features(self):
        return {**self.action_features, self.config.camera: (96, 128, 3)}

    def get_observation(self):
        y, x = np.mgrid[-40:40:96j, -40:40:128j]
        across, down = world.ball - world.joints
        is_ball = np.hypot(x - across, y - down) < 6
        frame = np.where(is_ball[..., None], [200, 40, 40], 120).astype(np.uint8)
        joints = {key: float(world.joints[column]) for key, column in self.columns.items()}
        return {**joints, self.config.camera: 0 * frame if world.is_covered else frame}

    def send_action(self, action):
        target = np.array([action[key] for key in sorted(self.columns, key=self.columns.get)])
        world.joints = (world.joints + target) / 2
        world.sent.append(target)
        return action


@TeleoperatorConfig.register_subclass("stand_in")
@dataclasses.dataclass
class LeaderConfig(TeleoperatorConfig):
    has_motors: bool = False
    starts_near: bool = False  # As when a person has lined the leader up with the arm.


class Leader(Device, Teleoperator):
    config_class, name = LeaderConfig, "stand_in"
    action_features = types.MappingProxyType({"pan.pos": float, "lift.pos": float})

    def __init__(self, config):
        super().__init__(config)
        self.has_motors, self.is_stiff = config.has_motors, False
        self.is_near = config.starts_near

    @property
    def feedback_features(self):
        return self.action_features if self.has_motors else {}

    def enable_torque(self):
        self.is_stiff = True

    def disable_torque(self):
        self.is_stiff = False

    def get_action(self):
        share, self.is_near = 0 if self.is_stiff else 0.02 if self.is_near else 0.3, False
        target = world.joints + share * (world.ball - world.joints)
        return dict(zip(self.action_features, target.tolist(), strict=True))

    def send_feedback(self, feedback):
        pass
