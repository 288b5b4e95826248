import logging
import runpy

import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.data import (
    RecordWriter,
    TFRecordReplayWriter,
    infer_specs,
    read_dataset,
)
from tensor2robot.data.framing import verified_records
from tensor2robot.data.sources import find_record_files
from tensor2robot.data.storage import to_message
from tensor2robot.errors import DataError
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tests.data.records import column, encoded, example, numbered, pixels, write

N = {"n": Spec((), tf.int64)}


@pytest.mark.both_engines
def test_compression_is_told_by_content_and_sidecars_are_noted(tmp_path, caplog):
    folder = tmp_path / "démos, day [2]"
    folder.mkdir()
    numbered(folder / "a.gz", [0, 1])
    numbered(folder / "b.tfrecord", [2], "GZIP")
    numbered(folder / "c.txt", [3, 4], "ZLIB")
    numbered(folder / "d.tfrecord", [], "GZIP")
    numbered(folder / "a.tfrecord.spec", [99])
    (folder / "README.md").write_text("Notes")
    with caplog.at_level(logging.INFO, "tensor2robot"):
        assert column(read_dataset(folder, N, batch_size=2)) == [0, 1, 2, 3, 4]
    assert "README.md, a.tfrecord.spec" in caplog.text


def test_files_globs_lists_and_comma_lists_name_the_same_files(tmp_path):
    a, b = (str(numbered(tmp_path / f"{name} 1.tfrecord", [0])) for name in "ab")
    for patterns in (tmp_path, tmp_path / "*.tfrecord", [a, b], f"{a}, {b}", f"tfrecord:{a},{b}"):
        assert [file.path for file in find_record_files(patterns)] == [a, b]


def test_any_path_that_gfile_opens_works(tmp_path):
    with RecordWriter(f"file://{tmp_path}/new/a.tfrecord", N, compression="zlib") as writer:
        writer.write({"n": 7})
    assert column(read_dataset(f"file://{tmp_path}/new", N)) == [7]


def test_paths_without_records_say_why(tmp_path):
    numbered(tmp_path / "train.tfrecord", [])
    (tmp_path / "notes.csv").write_text("a,b")
    cases = {
        "trian.tfrecord": "No file matches .* Did you mean 'train.tfrecord'",
        "none/*.tfrecord": "There is no folder",
        "notes.csv": "expected a TFRecord file",
        "*.csv": "expected TFRecord files, found notes.csv",
        "train.tfrecord": "expected records, found none",
    }
    for name, words in cases.items():
        with pytest.raises(DataError, match=words):
            read_dataset(tmp_path / name, N)


def test_specs_are_inferred_from_records(tmp_path):
    common = {"q": [1.0, 2.0], "name": [b"x"], "depth": [encoded(np.ones((9, 8), np.uint16))]}
    first = example(**common, tags=[1], rare=[1.0], image=[encoded(pixels(), "JPEG")])
    path = write(tmp_path / "a", [first, example(**common, tags=[1, 2], image=[b""])])
    assert {key: repr(spec.replace(name=None)) for key, spec in infer_specs(path).items()} == {
        "depth": repr(Spec((9, 8, 1), tf.uint16, data_format="png")),
        "image": repr(Spec((12, 16, 3), tf.uint8, data_format="jpeg")),
        "name": repr(Spec((), tf.string)),
        "q": repr(Spec(2, tf.float32)),
        "rare": repr(Spec(1, tf.float32, is_optional=True)),
        "tags": repr(Spec([None], tf.int64)),
    }


def test_an_optional_key_that_no_record_has_is_left_out(tmp_path):
    specs = {"n": Spec((), tf.int64, is_optional=True), "m": Spec((), tf.int64, is_optional=True)}
    dataset = read_dataset(numbered(tmp_path / "a", [5]), specs)
    assert [dict(batch) for batch in dataset.as_numpy_iterator()] == [{"n": [5]}]


def test_a_failed_write_keeps_the_old_file_and_the_new_records(tmp_path):
    path = numbered(tmp_path / "a.tfrecord", [1])
    with pytest.raises(DataError, match=r"a\.tfrecord, record 1"), RecordWriter(path, N) as writer:
        writer.write({"n": 2})
        writer.write({"n": "three"})
    assert column(read_dataset(tmp_path, N)) == [1]
    assert column(read_dataset(next(tmp_path.glob("*.partial")), N)) == [2]


def test_the_replay_writer_writes_records(tmp_path):
    writer = TFRecordReplayWriter()
    with pytest.raises(DataError, match="no open file"):
        writer.write([])
    writer.open(tmp_path / "log" / "a")
    writer.write(tf.train.Example.FromString(example(n=[n])) for n in range(3))
    writer.close()
    path = tmp_path / "log" / "a.tfrecord"
    assert column(read_dataset(path, N, batch_size=2)) == [0, 1, 2]


def test_the_fixtures_are_what_their_script_writes(test_data, tmp_path):
    def contents(folder):
        files = find_record_files([folder, folder / "episodes"])
        messages = [to_message(record) for file in files for record in verified_records(file)]
        for message in messages:  # JPEG bytes vary with the library's version.
            message.context.feature.pop("image", None)
            message.feature_lists.feature_list.pop("camera", None)
        return messages, (folder / "episodes" / "t2r_dataset.json").read_text()

    runpy.run_path(str(test_data / "generate.py"))["generate"](tmp_path)
    assert len(contents(tmp_path)[0]) == 32 + 256 + 9
    assert contents(tmp_path) == contents(test_data)
