from .actions import with_actions
from .episode import Episode, note
from .importing import import_episodes
from .video import read_video

__all__ = ["Episode", "import_episodes", "note", "read_video", "with_actions"]
