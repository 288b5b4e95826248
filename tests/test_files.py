import os
import uuid

import pytest

from tensor2robot._internal import fs
from tensor2robot.errors import ConfigError, DataError

NAMES = ["lr[0.1]", "a*b?", "two words, one", "12:30", "file:x", "größe 日本", "50%20", "x~"]


@pytest.fixture(params=["local", "memory", "ram"])
def root(request, tmp_path):
    if request.param == "ram":
        pytest.importorskip("tensorflow")
    return str(tmp_path) if request.param == "local" else f"{request.param}://{uuid.uuid4().hex}"


@pytest.mark.parametrize("name", NAMES)
def test_every_character_of_a_name_stands_for_itself(root, name):
    folder, moved = f"{root}/{name}", f"{root}/new {name}"
    fs.write_text(f"{root}/lr0/keep", "kept")
    fs.write_text(f"{folder}/sub/{name}.txt", name)
    fs.write_bytes(f"{folder}/empty", b"")
    assert fs.list_dir(folder + "/") == ["empty", "sub"]
    assert fs.glob(f"{folder}/s*/*.txt") == [f"{folder}/sub/{name}.txt"]
    fs.rename(folder, moved)
    assert fs.list_files(moved) == ["empty", f"sub/{name}.txt"]
    assert fs.read_text(f"{moved}/sub/{name}.txt") == name
    assert fs.size(f"{moved}/sub/{name}.txt") == len(name.encode())
    fs.remove(moved)
    assert fs.list_files(root) == ["lr0/keep"]
    assert not fs.exists(folder)


def test_a_missing_file_raises_the_error_asked_for(root):
    with pytest.raises(DataError, match=r"Cannot read .*nothing"):
        fs.read_text(f"{root}/nothing", DataError)
    assert fs.list_dir(f"{root}/nothing") == fs.glob(f"{root}/nothing/*") == []


def test_a_stamp_changes_when_a_file_is_replaced_by_one_of_its_size(tmp_path):
    fs.write_text(tmp_path / "a", "1")
    first = fs.stamp(tmp_path / "a")
    assert fs.stamp(tmp_path / "a") == first
    fs.write_text(tmp_path / "a", "2")
    assert fs.stamp(tmp_path / "a") != first


def test_the_spellings_of_a_local_path_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my größe"
    for typed in ["~/my größe/", folder, folder.as_uri(), f"FILE://{folder}//"]:
        assert fs.normalize(typed) == str(folder)
        assert not fs.is_remote(typed)
    fs.write_text("file:x::y", "here")
    assert fs.glob("f*") == os.listdir() == ["file:x::y"]
    assert fs.has_suffix("POLICY.TFLite", ".tflite")


def test_removing_a_link_leaves_what_it_points_to(tmp_path):
    fs.write_text(tmp_path / "data" / "episode", "kept")
    fs.make_dirs(tmp_path / "run")
    (tmp_path / "run" / "link").symlink_to(tmp_path / "data")
    fs.remove(tmp_path / "run")
    assert fs.list_files(tmp_path) == ["data/episode"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a").write_bytes(f"größe{newline}2{newline}".encode(encoding))
    assert fs.read_text(tmp_path / "a") == "größe\n2\n"


def test_other_encodings_and_unknown_schemes_are_named(tmp_path):
    (tmp_path / "a").write_bytes("1\ngröße".encode("latin-1"))
    with pytest.raises(ConfigError, match="line 2: expected UTF-8"):
        fs.read_text(tmp_path / "a")
    (tmp_path / "a").write_bytes("1".encode("utf-16"))
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        fs.read_text(tmp_path / "a")
    with pytest.raises(ConfigError, match="Cannot open nosuch://a"):
        fs.exists("nosuch://a")
