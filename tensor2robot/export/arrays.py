"""The arrays that a signature takes, and what a graph calls them. Needs NumPy alone."""

import collections
import keyword
import re
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK

Arrays = dict[str, np.ndarray]
JsonSpecs = Mapping[str, Mapping[str, Any]]


def array_specs(specs: JsonSpecs) -> dict[str, ArraySpec]:
    """Reads what `specs_to_json` wrote."""
    return {key: ArraySpec.of(fields) for key, fields in specs.items()}


def input_specs(specs: JsonSpecs, prefix: str = "") -> dict[str, ArraySpec]:
    """What a signature takes: the required specs, window masks, and each sequence's length."""
    declared = array_specs(specs)
    for key, spec in list(declared.items()):
        if spec.is_sequence:
            declared[f"{key}_length"] = ArraySpec((), np.dtype(np.int64), is_optional=True)
    lengths = length_keys(declared)
    return {
        prefix + key: spec
        for key, spec in declared.items()
        if not declared[lengths.get(key, key)].is_optional
        or key.rpartition("/")[2] in (HISTORY_MASK, CHUNK_MASK)
    }


def length_keys(specs: Mapping[str, ArraySpec]) -> dict[str, str]:
    """Maps each optional `<key>_length` to the key of the sequence that it measures."""
    pairs = [(f"{key}_length", key) for key in specs]
    return {length: key for length, key in pairs if length in specs and specs[length].is_optional}


def full_lengths(sequences: np.ndarray, spec: ArraySpec) -> np.ndarray:
    """The lengths, as `spec` describes them, of a batch of sequences that has no padding."""
    axis = 1 + len(spec.shape)
    return np.full(sequences.shape[:axis], sequences.shape[axis], spec.dtype)


def batch_size(batch: Arrays) -> int:
    """The number of samples in a checked batch."""
    return len(next(iter(batch.values())))


def rows_of(batch: Arrays) -> list[Arrays]:
    """A batch of one for each sample."""
    return [{k: v[n : n + 1] for k, v in batch.items()} for n in range(batch_size(batch))]


def made_up_batch(specs: Mapping[str, ArraySpec], size: int, seed: int = 0) -> Arrays:
    """Inputs that any model should take: noise for floats and images, and zeros for indices."""
    generator = np.random.default_rng(seed)
    steps = 16  # Long enough for temporal convolutions.
    batch = {}
    for key, spec in specs.items():
        sizes = [n if n is not None else steps if axis else 4 for axis, n in enumerate(spec.shape)]
        shape = (size, *[steps] * spec.is_sequence, *sizes)
        if spec.dtype.kind == "f":
            batch[key] = generator.uniform(0.1, 1, shape).astype(spec.dtype)
        elif spec.dtype.kind == "u" and len(spec.shape) >= 3:
            batch[key] = generator.integers(np.iinfo(spec.dtype).max, size=shape, dtype=spec.dtype)
        else:
            filler = b"" if spec.dtype.kind == "O" else spec.dtype.kind == "b"
            batch[key] = np.full(shape, filler, spec.dtype)
    lengths = length_keys(specs).items()
    return batch | {length: full_lengths(batch[key], specs[length]) for length, key in lengths}


_ESCAPED = "escaped."


def graph_names(keys: Iterable[str]) -> dict[str, str]:
    """Maps each key to itself where it can, and `joint:0` to `escaped.joint_3a0`.

    TensorFlow makes both a node and a lower-case Python parameter of each name.
    """
    parameters = {key: re.sub(r"\W", "_", key).lower() for key in keys}
    counts = collections.Counter(parameters.values())

    def name(key: str, parameter: str) -> str:
        is_node = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_./-]*(?<!/)", key)
        is_reserved = keyword.iskeyword(key) or keyword.iskeyword(parameter) or parameter == "self"
        if is_node and not is_reserved and counts[parameter] == 1 and not key.startswith(_ESCAPED):
            return key
        safe = re.sub(rb"[^a-z0-9]", lambda match: b"_%02x" % match[0][0], key.encode())
        return _ESCAPED + safe.decode()

    return {key: name(key, parameter) for key, parameter in parameters.items()}


def key_of(name: str) -> str:
    """The inverse of `graph_names`."""
    if not name.startswith(_ESCAPED):
        return name
    return urllib.parse.unquote(name.removeprefix(_ESCAPED).replace("_", "%"))
