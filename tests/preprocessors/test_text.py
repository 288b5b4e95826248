"""A string feature, from records to a prediction."""

import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import layers
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.preprocessors import NormalizingPreprocessor
from tensor2robot.preprocessors import sentences as encoders

WORDS = ["[UNK]", "push", "left", "right", "à"]
FEATURES = {"instruction": {"shape": [], "dtype": "string"}, "x": {"shape": [1]}}
LABELS = {"move": {"shape": [1]}}


def write_encoder(folder, seed=0):
    """A sentence encoder whose network is a table of word vectors."""
    onnx, tokenizers = pytest.importorskip("onnx"), pytest.importorskip("tokenizers")
    pytest.importorskip("onnxruntime")
    table = np.random.default_rng(seed).normal(size=(len(WORDS), 4)).astype(np.float32)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Gather", ["table", "input_ids"], ["tokens"])],
        "words",
        [onnx.helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, [1, None])],
        [onnx.helper.make_tensor_value_info("tokens", onnx.TensorProto.FLOAT, [1, None, 4])],
        [onnx.numpy_helper.from_array(table, "table")],
    )
    versions = {"opset_imports": [onnx.helper.make_opsetid("", 13)], "ir_version": 8}
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.helper.make_model(graph, **versions), folder / "onnx" / "model.onnx")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture
def encoder(tmp_path):
    folder = write_encoder(tmp_path / "encoder")
    t2r.parse_gin_config([], [f"SentenceEncoder.model = {folder!r}"])
    return layers.SentenceEncoder()


def test_strings_become_the_encoders_vectors_and_each_is_encoded_once(encoder, monkeypatch):
    model = t2r.GeneralRegressionModel(FEATURES, LABELS, preprocessor_cls=NormalizingPreprocessor)
    sentences = ["push left", "à right", "push left", ""]
    features = {"instruction": tf.constant(sentences[:3]), "x": tf.zeros([3, 1])}
    expected, encoded = encoder(sentences[:3]), []
    call = type(encoder).__call__
    monkeypatch.setattr(type(encoder), "__call__", lambda *a: encoded.append(a[1]) or call(*a))

    model.preprocessor.fit([(features, {"move": tf.zeros([3, 1])})])
    preprocess = tf.function(lambda batch: model.preprocessor.preprocess(batch, None, "train")[0])
    np.testing.assert_array_equal(preprocess(features)["instruction"], expected)
    np.testing.assert_array_equal(
        preprocess(features | {"instruction": expected}).instruction, expected
    )
    assert encoded.count("push left") == encoded.count("à right") == 1
    assert np.isfinite(encoders.encode(encoder.data_format, np.array(sentences, object))).all()
    with pytest.raises(DataError, match="expected UTF-8"):
        encoders.encode(encoder.data_format, np.array([b"caf\xe9"], object))


def test_an_encoder_may_move_but_not_change(encoder, tmp_path, monkeypatch):
    data_format, sentence = encoder.data_format, np.array("push right", object)
    write_encoder(tmp_path / "encoder", seed=1)
    with pytest.raises(ConfigError, match="T2R_SENTENCE_ENCODER"):
        encoders.encode(data_format, sentence)
    monkeypatch.setenv("T2R_SENTENCE_ENCODER", write_encoder(tmp_path / "copy"))
    np.testing.assert_array_equal(encoders.encode(data_format, sentence), encoder("push right"))
