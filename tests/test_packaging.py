import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_holds_every_module_and_config(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "exports")
    shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    command = [sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "source"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith((".py", ".gin"))}
    expected = {
        "tensor2robot/" + path.relative_to(ROOT).as_posix().removeprefix("tensor2robot/")
        for folder in ("tensor2robot", "meta_learning", "research")
        for pattern in ("*.py", "*.gin")
        for path in (ROOT / folder).rglob(pattern)
    }
    assert packed == expected
