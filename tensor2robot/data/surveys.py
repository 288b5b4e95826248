"""The specs of data that has no sidecar, as its records show them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor2robot.data.messages import entries_of, features_of
from tensor2robot.data.pictures import ImageInfo, peek_image
from tensor2robot.data.storage import STRINGS
from tensor2robot.specs.array_spec import ArraySpec


@dataclasses.dataclass
class KeySummary:
    """What some records hold under one key."""

    is_sequence: bool
    filled: int = 0  # The records in which it has a value.
    dtypes: set[np.dtype] = dataclasses.field(default_factory=set)
    counts: set[int] = dataclasses.field(default_factory=set)
    images: set[ImageInfo | None] = dataclasses.field(default_factory=set)

    def add(self, features: Sequence[Any]) -> None:
        self.filled += any(entries_of(feature)[1] for feature in features)
        for index, feature in enumerate(features):
            dtype, values = entries_of(feature)
            self.counts.add(len(values))
            if dtype is not None:
                self.dtypes.add(dtype)
            if dtype == STRINGS and not index and values and values[0] and not self.images & {None}:
                self.images.add(peek_image(values[0]))

    def to_spec(self, key: str, total_records: int) -> ArraySpec | None:
        """The spec that reads all of them. None if they have no type, or several."""
        if len(self.dtypes) != 1:
            return None
        (dtype,), counts = self.dtypes, self.counts - {0}
        shape: list[int | None] = [*counts] if len(counts) == 1 else [None]
        shape = [] if dtype == STRINGS and shape == [1] else shape
        is_optional = self.filled < total_records or 0 in self.counts
        spec = ArraySpec(tuple(shape), dtype, key, is_optional, self.is_sequence)
        images = [image for image in self.images if image]
        if len({(image.shape[:2], image.dtype) for image in images}) != 1 or None in self.images:
            return spec
        image = max(images, key=lambda image: (image.shape, image.data_format))
        return spec.replace(
            shape=(*shape, *image.shape), dtype=image.dtype, data_format=image.data_format
        )


def summarize_keys(summaries: dict[str, KeySummary], message: Any) -> None:
    """Adds one record to the summaries of its keys."""
    for key, is_sequence, features in features_of(message):
        if key not in summaries:
            summaries[key] = KeySummary(is_sequence)
        summaries[key].add(features)
