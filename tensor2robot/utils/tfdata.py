"""The TF1 path of the record pipelines in `tensor2robot.data`."""

from tensor2robot.data import create_compress_fn, create_decompress_fn, create_parse_tf_example_fn
from tensor2robot.data.abstract_input_generator import get_batch_size
from tensor2robot.data.tf1_pipelines import (
    default_input_fn_tmpl,
    get_data_format_and_filenames,
    get_data_format_and_filenames_list,
    get_input_fn,
    infer_data_format,
    parallel_read,
    serialized_to_parsed,
)

__all__ = [
    "create_compress_fn",
    "create_decompress_fn",
    "create_parse_tf_example_fn",
    "default_input_fn_tmpl",
    "get_batch_size",
    "get_data_format_and_filenames",
    "get_data_format_and_filenames_list",
    "get_input_fn",
    "infer_data_format",
    "parallel_read",
    "serialized_to_parsed",
]
