"""Sentences to vectors, in training and on the robot. Needs no TensorFlow."""

import functools
import hashlib
import os
from collections.abc import Sequence

import numpy as np

from tensor2robot._internal.optional import configurable, find_files
from tensor2robot.errors import ConfigError, DataError, import_extra
from tensor2robot.specs.keys import TEXT

_FILES = ("onnx/model.onnx", "tokenizer.json")
# Names the folder to use in place of the encoder that a model was trained with, as on a robot.
_FOLDER_VARIABLE = "T2R_SENTENCE_ENCODER"
_REMEMBERED_SENTENCES = 2**16


@configurable
class SentenceEncoder:
    """A sentence-transformers model under ONNX Runtime. It needs the extra `language`.

    Args:
      model: A folder with `tokenizer.json` and `onnx/model.onnx`, or the name of such a repository
        on Hugging Face, which is downloaded once. The default is all-MiniLM-L6-v2, of 90 MB.

    Raises:
      ConfigError: If the files cannot be found or read.
    """

    def __init__(self, model: str | os.PathLike[str] = "Xenova/all-MiniLM-L6-v2") -> None:
        runtime, tokenizers = (
            import_extra(name, "language", "SentenceEncoder")
            for name in ("onnxruntime", "tokenizers")
        )
        self._model = os.fspath(model)
        self._files = find_files(self._model, _FILES, "SentenceEncoder", "language")
        network, vocabulary = map(str, self._files)
        try:
            self._session = runtime.InferenceSession(network, providers=["CPUExecutionProvider"])
            tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
        except Exception as error:  # Both libraries raise plain Exceptions.
            raise ConfigError(f"SentenceEncoder.model: cannot read {model} ({error})") from error
        self._tokenizer = getattr(tokenizer, "compile", lambda: tokenizer)()  # From version 1.0.

    def __call__(self, sentences: str | Sequence[str]) -> np.ndarray:
        """Encodes text.

        Returns:
          Each sentence's mean token, of unit length: [size] for one, and [N, size] for a list.
        """
        if not isinstance(sentences, str):
            return np.array([self(sentence) for sentence in sentences])
        tokens = self._tokenizer.encode(sentences)
        ids = np.array(tokens.ids, np.int64)[None, np.flatnonzero(tokens.attention_mask)]
        if not ids.size:  # Padding is empty text, and some tokenizers add no token to it.
            return np.zeros(self.size, np.float32)
        known = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        inputs = {wanted.name: known[wanted.name] for wanted in self._session.get_inputs()}
        mean = self._session.run(None, inputs)[0][0].mean(0)
        return mean / np.linalg.norm(mean)

    @functools.cached_property
    def size(self) -> int:
        """The length of a sentence's vector."""
        return len(self("a"))

    @functools.cached_property
    def data_format(self) -> str:
        """For a float spec of shape [..., `size`] that records and robots give as text."""
        return f"{TEXT}{self._digest}:{self._model}"

    @functools.cached_property
    def _digest(self) -> str:
        return hashlib.sha256(b"".join(file.read_bytes() for file in self._files)).hexdigest()[:16]


def encode(data_format: str, sentences: np.ndarray) -> np.ndarray:
    """Encodes sentences as a spec says. One that was seen before is only looked up.

    Args:
      data_format: A `SentenceEncoder`'s.
      sentences: Strings or UTF-8 bytes, in an array of any shape.

    Returns:
      float32 vectors, along one more axis.

    Raises:
      ConfigError: If the encoder is missing, or its files are no longer those that the spec names.
      DataError: If bytes are not UTF-8.
    """
    sentences = np.asarray(sentences, object)
    vectors = [_vector(data_format, sentence) for sentence in sentences.flat]
    return np.array(vectors, np.float32).reshape(*sentences.shape, _encoder(data_format).size)


@functools.lru_cache(_REMEMBERED_SENTENCES)
def _vector(data_format: str, sentence: str | bytes) -> np.ndarray:
    try:
        text = sentence.decode() if isinstance(sentence, bytes) else sentence
    except UnicodeDecodeError as error:
        raise DataError(f"A text feature: expected UTF-8, found {sentence[:60]!r}") from error
    return _encoder(data_format)(text)


@functools.cache
def _encoder(data_format: str) -> SentenceEncoder:
    digest, model = data_format.removeprefix(TEXT).split(":", 1)
    fix = f"Copy the files of {model} to a folder, and name that in {_FOLDER_VARIABLE}."
    source = os.environ.get(_FOLDER_VARIABLE) or model
    try:
        encoder = SentenceEncoder(source)
    except ConfigError as error:
        raise ConfigError(f"This model reads text, and its encoder is missing. {fix}") from error
    if encoder._digest != digest:
        raise ConfigError(
            f"{source}: expected the sentence encoder that the model was made with, whose digest "
            f"is {digest}; found {encoder._digest}. {fix}"
        )
    return encoder
