"""How large a record or an image may be."""

import dataclasses

from tensor2robot._internal.optional import configurable


@configurable
@dataclasses.dataclass(frozen=True)
class DataLimits:
    """Sizes past which data is taken for damaged, and refused. Set them from gin.

    Args:
      max_record_bytes: One record, which may be a whole episode, after decompression.
      max_image_pixels: One image's height times its width.
    """

    max_record_bytes: int = 2**30
    max_image_pixels: int = 2**26
