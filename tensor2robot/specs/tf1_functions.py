"""The functions of the TF1 library's `tensorspec_utils` that only its programs need."""

from typing import Any

import tensorflow as tf
from google.protobuf import text_format

from tensor2robot import _files
from tensor2robot.errors import ExportError, SpecError
from tensor2robot.specs import protos
from tensor2robot.specs.images import is_encoded_image_spec
from tensor2robot.specs.structure import Structure, flat_specs, flatten_spec_structure
from tensor2robot.specs.tensor_spec import ExtendedTensorSpec
from tensor2robot.specs.validation import validate_and_flatten


def tensorspec_to_feature_dict(
    tensor_spec_struct: Structure, decode_images: bool = True
) -> tuple[dict[str, Any], dict[str, ExtendedTensorSpec]]:
    """Describes specs to `tf.io.parse_example`. Unnamed specs are left out.

    Args:
      tensor_spec_struct: Any structure of specs.
      decode_images: Whether images are stored encoded, and so are parsed as strings.

    Returns:
      The parser's features and the specs, both by record key.
    """
    specs = {spec.name: spec for spec in flat_specs(tensor_spec_struct).values() if spec.name}

    def feature(spec: ExtendedTensorSpec) -> Any:
        is_encoded = decode_images and is_encoded_image_spec(spec)
        shape, dtype = (spec.shape[:-3], tf.string) if is_encoded else (spec.shape, spec.dtype)
        if spec.is_sequence:
            return tf.io.FixedLenSequenceFeature(shape, dtype)
        if spec.varlen_default_value is not None:
            return tf.io.VarLenFeature(dtype)
        return tf.io.FixedLenFeature(shape, dtype)

    return {name: feature(spec) for name, spec in specs.items()}, specs


def map_predict_fn_dict(
    spec_structure: Structure,
    spec_numpy: Structure,
    feed_dict: dict[str, Any] | None = None,
    ignore_batch: bool = False,
) -> dict[str, Any]:
    """Checks arrays against specs, and keys them by path. Arrays with no spec are left out.

    Args:
      spec_structure: The specs.
      spec_numpy: The arrays, in the same structure.
      feed_dict: A dict to add them to. None: a new one.
      ignore_batch: Whether the arrays have a batch axis that the specs lack.

    Returns:
      That dict.

    Raises:
      SpecError: If an array does not match its spec, or `feed_dict` has its key already.
    """
    arrays = validate_and_flatten(spec_structure, spec_numpy, ignore_batch)
    return _feed(
        feed_dict, {key: arrays[key] for key in flat_specs(spec_structure) if key in arrays}
    )


def map_feed_dict(
    spec_placeholders: Structure,
    spec_numpy: Structure,
    feed_dict: dict[tf.Tensor, Any] | None = None,
    ignore_batch: bool = False,
) -> dict[tf.Tensor, Any]:
    """Checks arrays against placeholders, and keys them by placeholder for `Session.run`.

    Args:
      spec_placeholders: From `make_placeholders`.
      spec_numpy: The arrays, in the same structure.
      feed_dict: A dict to add them to. None: a new one.
      ignore_batch: Has no effect, since a placeholder has every axis of its array.

    Returns:
      That dict.

    Raises:
      SpecError: If an array does not match its placeholder, or `feed_dict` has that already.
    """
    placeholders = flatten_spec_structure(spec_placeholders)
    arrays = map_predict_fn_dict(placeholders, spec_numpy)
    return _feed(feed_dict, {placeholders[key]: array for key, array in arrays.items()})


def _feed(feed_dict: dict[Any, Any] | None, values: dict[Any, Any]) -> dict[Any, Any]:
    feed_dict = {} if feed_dict is None else feed_dict
    if fed := [key for key in values if key in feed_dict]:
        raise SpecError(f"feed_dict: expected no value yet for {fed}, found one")
    feed_dict.update(values)
    return feed_dict


def write_t2r_assets_to_file(t2r_assets: Any, filename: _files.PathLike) -> None:
    """Writes the `T2RAssets` message `t2r_assets` to `filename`, as text."""
    _files.write_text(_files.normalize(filename), text_format.MessageToString(t2r_assets))


def load_t2r_assets_to_file(filename: _files.PathLike) -> Any:
    """Reads an export's `assets.extra/t2r_assets.pbtxt`.

    Args:
      filename: That file's path.

    Returns:
      A `T2RAssets` message, with `feature_spec`, `label_spec` and `global_step`.

    Raises:
      ExportError: If the file is missing, or holds something else.
    """
    text = _files.read_text(_files.normalize(filename), ExportError)
    try:
        return text_format.Parse(text, protos.T2RAssets())
    except text_format.ParseError as error:
        raise ExportError(f"{filename}: expected T2RAssets as text, found {error}") from error
