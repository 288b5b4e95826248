"""Images sorted into one folder for each class, on disk or in an archive."""

import functools
import io
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from tensor2robot.data.importers import files
from tensor2robot.data.importers.episode import Episode, note
from tensor2robot.data.importers.streams import parse_size
from tensor2robot.data.pictures import ImageInfo, encode_image, peek_image
from tensor2robot.data.storage import DataLimits, some
from tensor2robot.errors import DataError, check_choice
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Camera

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm")
_ARCHIVE_ERRORS = (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


class _Member(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes]


def read_episodes(
    source: files.Sources,
    size: int | Sequence[int] | None = None,
    mode: Literal["L", "RGB"] | None = None,
    skip_bad_images: bool = False,
) -> Iterator[Episode]:
    """A folder or archive with a folder of images for each class.

    Args:
      source: Folders, or zip or tar archives.
      size: One side, or (height, width), to resize to.
      mode: Grey or colour. By default, grey if every image is.
      skip_bad_images: Leaves out damaged files.
    """
    check_choice("mode", mode, (None, "L", "RGB"))
    paths, sides = files.as_paths(source), parse_size(size)
    labels, total = _list_classes(paths)
    kinds: dict[ImageInfo, str] = {}
    skipped = []
    for path, member in ((p, m) for p in paths for m in _members(p) if _is_sample(m.name)):
        where = f"{path}: {member.name}"
        try:
            data, info = _convert(member, sides, mode)
        except (*_ARCHIVE_ERRORS, SyntaxError, ValueError, Image.DecompressionBombError) as bad:
            skipped.append(f"{where}: {bad}")
            if skip_bad_images:
                continue
            raise DataError(f"{skipped[0]}. --skip_bad_images leaves such files out.") from bad
        if info not in kinds:
            _check_alike(info, where, kinds)
            kinds[info] = where
        name = posixpath.dirname(member.name)
        context = {
            "image": data,
            "class": name.encode(errors="surrogateescape"),
            "label": labels[name],
        }
        shape = (*info.shape[:2], 1 if mode == "L" else 3)
        specs = (
            {"image": ArraySpec(shape, info.dtype, data_format=info.data_format)} if mode else {}
        )
        yield Episode({}, name=member.name, context=context, specs=specs)
    if not kinds:
        raise DataError(f"No image could be read. The first: {skipped[0]}")
    if skipped:
        note(f"Left out {len(skipped)} of {total} images. The first: {skipped[0]}")


def _members(path: Path) -> Iterator[_Member]:
    """Yields a source's files. A tar archive is read front to back, as compression demands."""
    try:
        if path.is_dir():
            for file in sorted(files.walk(path), key=lambda file: (file.parent.parts, file.name)):
                size = file.stat().st_size
                yield _Member(file.relative_to(path).as_posix(), size, file.read_bytes)
        elif not path.exists():
            raise DataError(f"{path}: expected a folder or an archive, found no such path")
        elif tarfile.is_tarfile(path):
            with tarfile.open(path) as tar:
                for entry in filter(tarfile.TarInfo.isfile, tar):
                    read = tar.extractfile(entry).read  # type: ignore[union-attr]
                    yield _Member(posixpath.normpath(entry.name), entry.size, read)
        else:
            with zipfile.ZipFile(path) as archive:
                for item in sorted(archive.infolist(), key=lambda item: item.filename):
                    if not item.is_dir():
                        name = posixpath.normpath(item.filename.replace("\\", "/"))
                        yield _Member(name, item.file_size, functools.partial(archive.read, item))
    except _ARCHIVE_ERRORS as error:
        raise DataError(
            f"{path}: expected a folder, or a whole zip or tar archive; found an error ({error})"
        ) from error


def _is_sample(name: str) -> bool:
    return "/" in name and name.lower().endswith(_SUFFIXES) and not files.is_hidden(name)


def _list_classes(paths: list[Path]) -> tuple[dict[str, int], int]:
    """Returns each class's label, and the number of images."""
    classes, total = set(), 0
    for path in paths:
        before, others = total, []
        for member in _members(path):
            if _is_sample(member.name):
                classes.add(posixpath.dirname(member.name))
                total += 1
            elif not files.is_hidden(member.name):
                others.append(member.name)
        if total == before:
            raise DataError(
                f"{path}: expected a folder of images for each class, such as cat/1.png; found "
                f"{', '.join(others[:3]) or 'no files'}"
            )
        if others:
            note(f"left out files that are not images in a class's folder: {some(others, str)}")
    return {name: label for label, name in enumerate(sorted(classes))}, total


def _convert(
    member: _Member, sides: tuple[int, int] | None, mode: str | None
) -> tuple[bytes, ImageInfo]:
    limits = DataLimits()
    if member.size > limits.max_record_bytes:
        raise ValueError(f"its {member.size:,} bytes are past DataLimits.max_record_bytes")
    data = member.read()
    try:
        image = Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        raise ValueError(f"expected an image, found bytes that start {data[:8]!r}") from None
    if image.height * image.width > limits.max_image_pixels:
        raise ValueError(f"{image.height}×{image.width} is past DataLimits.max_image_pixels")
    image.load()
    info = peek_image(data)
    if info and not sides:
        return data, info
    if image.mode.startswith(("I", "F")) or (info and info.dtype == np.uint16):
        raise ValueError("expected 8 bits a channel, found more; only a PNG kept at its size can")
    converted = image.convert(mode or ("L" if image.mode in ("1", "L", "LA") else "RGB"))
    pixels = np.atleast_3d(np.asarray(converted))
    pixels = Camera((image.height, image.width)).prepare(pixels, sides or pixels.shape[:2])
    height, width, channels = pixels.shape
    return encode_image(pixels, "png"), ImageInfo("png", (height, width, channels), pixels.dtype)


def _check_alike(info: ImageInfo, where: str, kinds: dict[ImageInfo, str]) -> None:
    def words(kind: ImageInfo) -> str:
        return f"{kind.shape[0]}×{kind.shape[1]} in {8 * kind.dtype.itemsize} bits"

    for other, other_where in kinds.items():
        if words(other) != words(info):
            raise DataError(
                f"{where}: expected {words(other)}, like {other_where}; found {words(info)}. "
                "Give --size to resize them all."
            )
