import os
import tempfile

# LeRobot reads these when it is imported.
_CACHE = tempfile.TemporaryDirectory()
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_LEROBOT_HOME": _CACHE.name}
