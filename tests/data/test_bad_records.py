import gin
import pytest
import tensorflow as tf

from tensor2robot.bin import t2r
from tensor2robot.data import DefaultRecordInputGenerator, read_dataset
from tensor2robot.errors import DataError
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tests.data.records import column, encoded, example, numbered, pixels, write
from tests.support.toys import Reach

N = {"n": Spec((), tf.int64)}
GOOD = example(joints=[1.0, 2.0, 3.0], action=[1.0, 2.0])
BAD = example(joints=[1.0, 2.0], actions=[1.0, 2.0])


@pytest.mark.both_engines
def test_a_mismatch_in_training_names_the_file_the_record_and_every_key(tmp_path):
    write(tmp_path / "day1.tfrecord", [GOOD] * 10)
    path = write(tmp_path / "day2.tfrecord", [GOOD] * 71 + [BAD] + [GOOD] * 5)
    generator = DefaultRecordInputGenerator(tmp_path)
    generator.set_specification_from_model(Reach(), "train")
    with pytest.raises(tf.errors.OpError) as caught:
        list(generator.create_dataset_input_fn("train")().take(5))
    assert str(generator.explain_failure(caught.value)).splitlines() == [
        f"{path}, record 71 does not match the specs:",
        "  state (record key 'joints'): expected float32[3], found 2 floats",
        "  action (record key 'action'): missing; the record has 'actions'",
    ]


def test_sound_data_is_not_blamed_for_another_failure(test_data):
    generator = DefaultRecordInputGenerator(test_data / "reach.tfrecord")
    generator.set_specification_from_model(Reach(), "eval")
    generator.create_dataset("eval")
    assert generator.explain_failure(tf.errors.UnknownError(None, None, "other")) is None


@pytest.mark.parametrize(
    ("record", "spec", "words"),
    [
        (example(v=[1]), Spec((), tf.float32), r"expected float32\[\], found 1 integer"),
        (example(v=[b"1234"]), Spec((), tf.int32), "set data_format='raw'"),
        (example(v=[encoded(pixels())]), Spec((12, 16, 3), tf.uint8), "Set data_format='png'"),
        (example(v=[300]), Spec((), tf.uint8), "found 300, which uint8 cannot hold"),
        (example(v=[]), Spec((), tf.float32), "set is_optional=True"),
        (example(v=[1]), Spec((), tf.int64, is_sequence=True), "Set is_sequence=False"),
        (example({"v": [[1], [1, 2]]}), Spec((), tf.int64, is_sequence=True), "at step 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mismatch_in_the_first_record_is_raised_at_once(tmp_path, record, spec, words):
    with pytest.raises(DataError, match=f"(?s)record 0 .*{words}"):
        read_dataset(write(tmp_path / "a", [record]), {"v": spec})


def test_an_image_that_is_cut_short_is_named_and_can_be_skipped(tmp_path):
    jpeg = encoded(pixels(32, 32), "JPEG")
    images = [jpeg, jpeg[:-300], jpeg]
    path = write(tmp_path / "a", [example(n=[n], rgb=[image]) for n, image in enumerate(images)])
    specs = {**N, "rgb": Spec((32, 32, 3), tf.uint8, data_format="jpeg")}
    with pytest.raises(DataError, match=r"(?s)record 1 .*'rgb'.*truncated or corrupt"):
        list(read_dataset(path, specs))
    assert column(read_dataset(path, specs, skip_bad_records=True)) == [0, 2]


def test_bytes_that_are_no_example_are_named(tmp_path):
    with pytest.raises(DataError, match="record 1: expected an Example"):
        list(read_dataset(write(tmp_path / "a", [example(n=[1]), b"\xff\xff junk"]), N))


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_a_truncated_shard_is_named_before_reading_starts(tmp_path, compression):
    noise = [example(n=[n], pad=[pixels(seed=n).tobytes()]) for n in range(4)]
    path = write(tmp_path / "a.tfrecord", noise, compression)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(DataError, match=r"a\.tfrecord, record 3: truncated"):
        read_dataset(path, N)
    assert column(read_dataset(path, N, skip_bad_records=True)) == [0, 1, 2]


@pytest.mark.parametrize(("offset", "words"), [(1, "length"), (20, "data")])
def test_a_flipped_bit_is_named(tmp_path, offset, words):
    path = numbered(tmp_path / "a.tfrecord", range(5))
    data = bytearray(path.read_bytes())
    data[len(data) // 5 * 2 + offset] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=f"record 2: corrupt: its {words} fails"):
        list(read_dataset(path, N))


def test_a_shard_whose_start_is_damaged_is_not_taken_for_a_sidecar(tmp_path):
    numbered(tmp_path / "a.tfrecord", [1])
    path = numbered(tmp_path / "b.tfrecord", [2])
    path.write_bytes(b"\0" + path.read_bytes()[1:])
    with pytest.raises(DataError, match=r"b\.tfrecord, record 0"):
        read_dataset(tmp_path, N)
    assert column(read_dataset(tmp_path, N, skip_bad_records=True)) == [1]


@pytest.mark.both_engines
def test_skipping_reports_its_count_even_while_a_graph_is_built(tmp_path, caplog):
    write(tmp_path / "a", [BAD, GOOD, GOOD])
    write(tmp_path / "b", [GOOD, BAD, BAD, GOOD])
    generator = DefaultRecordInputGenerator(tmp_path, skip_bad_records=True)
    generator.set_specification_from_model(Reach(), "eval")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        batch = generator.create_dataset_input_fn("eval")().get_single_element()
        assert session.run(batch[0]["state"]).shape == (4, 3)
    assert generator.num_skipped_records == 3
    assert "Skipping 3 bad records of 7" in caplog.text


def test_skipping_every_record_is_an_error(tmp_path):
    with pytest.raises(DataError, match="Every record is bad"):
        read_dataset(write(tmp_path / "a", [BAD, BAD]), N, skip_bad_records=True)


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_a_record_past_the_limit_is_refused_unread(tmp_path, compression):
    path = write(tmp_path / "a", [example(n=[1]), example(n=[2], pad=[bytes(999)])], compression)
    gin.bind_parameter("DataLimits.max_record_bytes", 1000)
    with pytest.raises(
        DataError, match=r"record 1: expected at most 1,000 bytes.*max_record_bytes"
    ):
        read_dataset(path, N)


def test_the_train_command_names_a_bad_record_without_a_traceback(tmp_path, capsys):
    path = write(tmp_path / "a.tfrecord", [GOOD, GOOD, b"\xff\xff junk"])
    bindings = [
        "train_eval_model.t2r_model = @GeneralRegressionModel()",
        "GeneralRegressionModel.feature_spec = {'joints': {'shape': [3]}}",
        "GeneralRegressionModel.label_spec = {'action': {'shape': [2]}}",
        "GeneralRegressionModel.hidden_sizes = []",
        "train_eval_model.input_generator_train = @DefaultRecordInputGenerator()",
        f"DefaultRecordInputGenerator.file_patterns = {str(path)!r}",
    ]
    assert (
        t2r.run(["train", "--model_dir", str(tmp_path / "run"), "--gin_bindings", *bindings]) == 1
    )
    assert f"t2r: error: {path}, record 2: expected an Example" in capsys.readouterr().err
