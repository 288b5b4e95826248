from .images import is_encoded_image_spec
from .sampling import make_constant_numpy, make_placeholders, make_random_numpy, make_random_tensors
from .serialization import convert_to_tensorspecstruct, specs_from_json, specs_to_json
from .struct import TensorSpecStruct
from .structure import (
    assert_valid_spec_structure,
    flatten_spec_structure,
    is_flat_spec_or_tensors_structure,
    pack_flat_sequence_to_spec_structure,
)
from .tensor_spec import ExtendedTensorSpec
from .transforms import (
    add_sequence_length_specs,
    cast_bfloat16_to_float32,
    cast_float32_to_bfloat16,
    copy_tensorspec,
    filter_required_flat_tensor_spec,
    filter_spec_structure_by_dataset,
    maybe_ignore_batch,
    pad_or_clip_tensor_to_spec_shape,
    replace_dtype,
    tensorspec_from_tensors,
)
from .validation import (
    assert_equal,
    assert_equal_spec_or_tensor,
    assert_required,
    validate_and_flatten,
    validate_and_pack,
)
from .window import EpisodeWindow

__all__ = [
    "EpisodeWindow",
    "ExtendedTensorSpec",
    "TensorSpecStruct",
    "add_sequence_length_specs",
    "assert_equal",
    "assert_equal_spec_or_tensor",
    "assert_required",
    "assert_valid_spec_structure",
    "cast_bfloat16_to_float32",
    "cast_float32_to_bfloat16",
    "convert_to_tensorspecstruct",
    "copy_tensorspec",
    "filter_required_flat_tensor_spec",
    "filter_spec_structure_by_dataset",
    "flatten_spec_structure",
    "is_encoded_image_spec",
    "is_flat_spec_or_tensors_structure",
    "make_constant_numpy",
    "make_placeholders",
    "make_random_numpy",
    "make_random_tensors",
    "maybe_ignore_batch",
    "pack_flat_sequence_to_spec_structure",
    "pad_or_clip_tensor_to_spec_shape",
    "replace_dtype",
    "specs_from_json",
    "specs_to_json",
    "tensorspec_from_tensors",
    "validate_and_flatten",
    "validate_and_pack",
]
