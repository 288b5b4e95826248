from .array_spec import ArraySpec
from .description import Camera, Description, Part
from .sampling import make_constant_numpy, make_placeholders, make_random_numpy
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
    cast_float32_to_bfloat16,
    copy_tensorspec,
    filter_required_flat_tensor_spec,
    is_encoded_image_spec,
    replace_dtype,
)
from .validation import (
    assert_equal,
    assert_required,
    validate_and_flatten,
    validate_and_pack,
)
from .window import EpisodeWindow

__all__ = [
    "ArraySpec",
    "Camera",
    "Description",
    "EpisodeWindow",
    "ExtendedTensorSpec",
    "Part",
    "TensorSpecStruct",
    "add_sequence_length_specs",
    "assert_equal",
    "assert_required",
    "assert_valid_spec_structure",
    "cast_float32_to_bfloat16",
    "convert_to_tensorspecstruct",
    "copy_tensorspec",
    "filter_required_flat_tensor_spec",
    "flatten_spec_structure",
    "is_encoded_image_spec",
    "is_flat_spec_or_tensors_structure",
    "make_constant_numpy",
    "make_placeholders",
    "make_random_numpy",
    "pack_flat_sequence_to_spec_structure",
    "replace_dtype",
    "specs_from_json",
    "specs_to_json",
    "validate_and_flatten",
    "validate_and_pack",
]
