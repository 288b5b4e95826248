"""Sentences to vectors."""

import os
from collections.abc import Sequence
from pathlib import Path

import gin
import numpy as np

from tensor2robot.errors import ConfigError, import_extra

_FILES = ("onnx/model.onnx", "tokenizer.json")


@gin.configurable
class SentenceEncoder:
    """A sentence-transformers model under ONNX Runtime. It needs the extra `language`.

    Args:
      model: A folder with `tokenizer.json` and `onnx/model.onnx`, or the name of such a repository
        on Hugging Face, which is downloaded once. The default is all-MiniLM-L6-v2, of 90 MB.
    """

    def __init__(self, model: str | os.PathLike[str] = "Xenova/all-MiniLM-L6-v2") -> None:
        runtime, tokenizers = (
            import_extra(name, "language", "SentenceEncoder")
            for name in ("onnxruntime", "tokenizers")
        )
        network, vocabulary = _find(os.fspath(model))
        self._session = runtime.InferenceSession(network, providers=["CPUExecutionProvider"])
        tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
        self._tokenizer = getattr(tokenizer, "compile", lambda: tokenizer)()  # From version 1.0.

    def __call__(self, sentences: str | Sequence[str]) -> np.ndarray:
        """Each sentence's mean token, of unit length: [size] for one, and [N, size] for a list."""
        if not isinstance(sentences, str):
            return np.array([self(sentence) for sentence in sentences])
        tokens = self._tokenizer.encode(sentences)
        ids = np.array(tokens.ids, np.int64)[None, np.flatnonzero(tokens.attention_mask)]
        known = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        inputs = {wanted.name: known[wanted.name] for wanted in self._session.get_inputs()}
        mean = self._session.run(None, inputs)[0][0].mean(0)
        return mean / np.linalg.norm(mean)


def _find(model: str) -> list[str]:
    folder = Path(model).expanduser()
    if folder.is_dir() or model.startswith((".", "~", os.sep)):
        if missing := [name for name in _FILES if not (folder / name).is_file()]:
            raise ConfigError(f"SentenceEncoder.model: expected {missing} in the folder {folder}")
        return [str(folder / name) for name in _FILES]
    hub = import_extra("huggingface_hub", "language", "SentenceEncoder")
    try:
        return [hub.hf_hub_download(model, name) for name in _FILES]
    except Exception as error:  # Its HTTP client's errors have no base in common.
        raise ConfigError(
            f"Cannot fetch {model!r} from Hugging Face ({error}). Copy {list(_FILES)} to a folder, "
            "and set SentenceEncoder.model to that."
        ) from error
