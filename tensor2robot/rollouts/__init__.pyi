from .environments import DemonstrationPolicy, make_env
from .episode import run_episode
from .loop import collect_eval_loop
from .reports import summarize
from .running import run_env, run_meta_env
from .video import Video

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
