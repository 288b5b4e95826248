import os
from pathlib import Path

import pytest

from tensor2robot.errors import ConfigError, ExportError
from tensor2robot.export import list_versions, prune_versions
from tensor2robot.export.versions import write_version


def fill(folder):
    Path(folder, "saved_model.pb").touch()


def test_versions_are_in_numeric_order_and_strays_are_ignored(tmp_path):
    for name in ("10", "9", "notes", ".tmp-1"):
        (tmp_path / name).mkdir()
        fill(tmp_path / name)
    (tmp_path / "11").mkdir()
    assert [os.path.basename(path) for path in list_versions(tmp_path)] == ["9", "10"]
    assert list_versions(tmp_path / "absent") == []


def test_versions_written_in_one_second_differ_and_pruning_keeps_the_newest(tmp_path):
    written = [write_version(tmp_path, fill) for _ in range(4)]
    prune_versions(tmp_path, None)
    assert list_versions(tmp_path) == written
    prune_versions(tmp_path, 2)
    assert sorted(str(path) for path in tmp_path.iterdir()) == written[2:]
    with pytest.raises(ConfigError, match="found 0"):
        prune_versions(tmp_path, 0)


def test_a_version_is_invisible_until_whole_and_a_failed_one_leaves_nothing(tmp_path):
    def fail(folder):
        fill(folder)
        assert list_versions(tmp_path) == []
        raise OSError("No space left on device")

    with pytest.raises(ExportError, match="No space left"):
        write_version(tmp_path, fail)
    assert list(tmp_path.iterdir()) == []


def test_a_version_is_not_written_inside_another(tmp_path):
    with pytest.raises(ExportError, match="is itself an export"):
        write_version(write_version(tmp_path, fill), fill)
