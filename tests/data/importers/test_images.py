import shutil

import numpy as np
import pytest
from PIL import Image

from tensor2robot import data
from tensor2robot.bin import t2r
from tensor2robot.data.importers import writer
from tensor2robot.data.sources import find_record_files
from tensor2robot.errors import DataError
from tests.data.importers.sources import encoded, messages, pixels, write_images


@pytest.fixture
def classes(tmp_path):
    return write_images(tmp_path / "my classes")


@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
def test_images_keep_their_bytes_and_get_sorted_labels(classes, tmp_path, archive, monkeypatch):
    monkeypatch.setattr(writer, "_SHARD_BYTES", 1000)
    source = shutil.make_archive(tmp_path / "all", archive, classes) if archive else classes
    assert t2r.run(["import", "images", str(source), "--out", str(tmp_path / "out")]) == 0
    features = [message.context.feature for message in messages(tmp_path / "out")]
    found = {
        f["image"].bytes_list.value[0]: (*f["class"].bytes_list.value, *f["label"].int64_list.value)
        for f in features
    }
    first, second = ("a/ü x".encode(), 0), (b"b", 1)
    assert found == {encoded(pixels(seed=n)): first if n else second for n in range(3)}
    assert len(find_record_files(tmp_path / "out")) == 2


def test_images_are_resized_with_lanczos(classes, tmp_path):
    assert data.import_images(classes, tmp_path / "out", size=(4, 6), mode="L") == 3
    (batch,) = data.read_dataset(tmp_path / "out").as_numpy_iterator()
    expected = Image.fromarray(pixels()).convert("L").resize((6, 4), Image.Resampling.LANCZOS)
    np.testing.assert_array_equal(batch["image"][-1, ..., 0], expected)
    assert batch["label"].tolist() == [0, 0, 1]


def test_an_import_never_overwrites(classes):
    with pytest.raises(DataError, match="never overwrites"):
        data.import_images(classes, classes / "b")
    assert sorted(path.name for path in (classes / "b").iterdir()) == ["1.png", "notes.txt"]


def test_bad_images_are_named_and_leave_no_output(classes, tmp_path):
    out, odd = tmp_path / "out", classes / "b" / "odd.png"
    odd.write_bytes(encoded(pixels(5, 5)))
    with pytest.raises(DataError, match=r"b/odd\.png: expected 12×16.*found 5×5.*--size"):
        data.import_images(classes, out)
    odd.write_bytes(encoded(pixels())[:100])
    with pytest.raises(DataError, match=r"b/odd\.png: .*truncated"):
        data.import_images(classes, out)
    with pytest.raises(DataError, match="whole zip or tar"):
        data.import_images(odd, out)
    assert not out.exists()
    assert data.import_images(classes, out, skip_bad_images=True) == 3
