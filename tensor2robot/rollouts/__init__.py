"""Running policies in Gymnasium environments, to collect data and to score them."""

from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

if TYPE_CHECKING:
    from tensor2robot.rollouts.environments import DemonstrationPolicy, make_env
    from tensor2robot.rollouts.episode import run_episode
    from tensor2robot.rollouts.loop import collect_eval_loop
    from tensor2robot.rollouts.running import run_env, run_meta_env
    from tensor2robot.rollouts.statistics import summarize
    from tensor2robot.rollouts.video import Video

__all__ = [
    "DemonstrationPolicy",
    "Video",
    "collect_eval_loop",
    "make_env",
    "run_env",
    "run_episode",
    "run_meta_env",
    "summarize",
]

__getattr__, __dir__ = lazy_exports(__name__)
