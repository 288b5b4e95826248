import functools
import io

import gin
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tensor2robot.data.images import all_usual_jpegs, decode_images
from tensor2robot.data.pictures import encode_image, image_mismatch
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tests.data.records import encoded, pixels


@functools.cache
def decoder(channels, dtype=tf.uint8):
    spec = Spec((None, None, channels), dtype, data_format="png")
    signature = [tf.TensorSpec([None], tf.string)]
    return tf.function(lambda s: decode_images(s, spec), input_signature=signature, autograph=False)


def distance_from_pillow(images, channels):
    mode = "RGB" if channels == 3 else "L"
    expected = [np.asarray(Image.open(io.BytesIO(image)).convert(mode), int) for image in images]
    decoded = decoder(channels)(images).numpy()
    return np.abs(decoded - np.reshape(expected, decoded.shape)).max()


@pytest.mark.both_engines
@pytest.mark.parametrize("channels", [1, 3])
def test_a_batch_of_mixed_kinds_decodes_as_pillow_does(channels):
    colour, exif = Image.fromarray(pixels()), Image.Exif()
    exif[0x0112] = 6
    images = [
        *(encoded(colour.convert(mode)) for mode in ("1", "L", "LA", "P", "RGB")),
        encoded(pixels(channels=4)),
        encoded(colour, "JPEG"),
        encoded(colour.convert("L"), "JPEG"),
        encoded(colour, "JPEG", progressive=True),
        encoded(colour, "JPEG", exif=exif, comment=b"\xff\xc0" * 9),
    ]
    assert distance_from_pillow(images, channels) == 0
    assert distance_from_pillow([encoded(colour.convert("CMYK"), "JPEG")], channels) <= 1


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("channels", [1, 3])
def test_outside_images_decode_as_pillow_does(samples, channels):
    paths = [*(samples / "png").iterdir(), *(samples / "jpeg").iterdir()]
    assert len(paths) == 38
    for path in paths:
        data = path.read_bytes()
        if not path.stem.endswith("16"):
            assert distance_from_pillow([data], channels) <= ("cmyk" in path.name), path
            continue
        image, deep = Image.open(path), decoder(3, tf.uint16)([data]).numpy()[0]
        if image.mode.startswith("I"):
            np.testing.assert_array_equal(deep[..., 0], np.asarray(image))
        else:  # Pillow keeps only the high byte of colour.
            np.testing.assert_array_equal(deep >> 8, np.asarray(image.convert("RGB")))


@pytest.mark.both_engines
@pytest.mark.parametrize("count", [1, 8, 11])
def test_small_jpegs_keep_their_order_on_the_quick_path(count):
    jpegs = [encoded(pixels(seed=seed), "JPEG") for seed in range(count)]
    assert all_usual_jpegs(jpegs, 12, 16) and not all_usual_jpegs(jpegs, 16, 12)
    images = decode_images(jpegs, Spec((12, 16, 3), tf.uint8, data_format="jpeg"))
    np.testing.assert_array_equal(images, [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs])


def with_jpeg_size(data, side):
    start = data.index(b"\xff\xc0") + 5
    return data[:start] + side.to_bytes(2, "big") * 2 + data[start + 4 :]


@pytest.mark.parametrize(
    ("data", "dtype", "words"),
    [
        (encoded(pixels(16, 12)), tf.uint8, "height 16 and width 12"),
        (encoded(pixels(16, 12), "JPEG"), tf.uint8, "height 16 and width 12"),
        (encoded(np.ones((12, 16), np.uint16)), tf.uint8, "16 bits"),
        (encoded(np.ones((12, 16), np.uint16)), tf.float32, "16 bits"),
        (encoded(pixels()), tf.uint16, "8 bits"),
        (encoded(pixels(), "BMP"), tf.uint8, "expected a JPEG or PNG"),
        (b"\xff\xd8\xff", tf.uint8, "expected a JPEG or PNG"),
        (with_jpeg_size(encoded(pixels(), "JPEG"), 60000), tf.uint8, "max_image_pixels"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_wrong_size_or_depth_is_refused_by_its_header(data, dtype, words):
    spec = Spec((12, 16, 3), dtype, data_format="jpeg")
    assert words in image_mismatch(data, spec)
    with pytest.raises(tf.errors.InvalidArgumentError, match="another size or bit depth"):
        decode_images([data], spec)


def test_the_pixel_limit_is_settable_and_covers_specs_of_any_size():
    spec, png = Spec((None, None, 3), tf.uint8, data_format="png"), encoded(pixels())
    gin.bind_parameter("DataLimits.max_image_pixels", 12 * 16)
    assert decode_images(png, spec).shape == (12, 16, 3)
    gin.bind_parameter("DataLimits.max_image_pixels", 12 * 16 - 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_image_pixels"):
        decode_images(png, spec)


def test_only_empty_images_are_zeros():
    images = decode_images([[b""], [b""]], Spec((2, 3, 1), tf.uint16, data_format="png"))
    np.testing.assert_array_equal(images, np.zeros((2, 1, 2, 3, 1)))


def test_a_written_jpeg_keeps_colour_edges_as_the_robot_sees_them():
    image = np.zeros((16, 16, 3), np.uint8)
    image[:, :7, 0] = image[:, 7:, 2] = 255
    decoded = decoder(3)([encode_image(image, "jpeg")]).numpy()[0]
    assert np.abs(decoded - image.astype(int)).max() < 25  # Halved chroma is off by 70 or more.
