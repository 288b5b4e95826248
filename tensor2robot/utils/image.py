"""The TF1 path of the image encoders."""

from tensor2robot.data.images import jpeg_string, numpy_to_image_string

__all__ = ["jpeg_string", "numpy_to_image_string"]
