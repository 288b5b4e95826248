"""One flat action as the several specs that a model may declare for it."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from tensor2robot.errors import SpecError
from tensor2robot.specs.array_spec import ArraySpec


def is_action(path: str) -> bool:
    return path.partition("/")[0] == "action"


class ActionLayout:
    """The specs of an action's parts, in the order that the flat action holds them.

    Args:
      specs: As a predictor has them. A critic's may start with an axis of `action_batch_size`.
      size: How many numbers one action has. None: specs that share a first axis, and have another
        after it, are taken to be such a critic's.

    Attributes:
      specs: Those of one action.
      batch_size: The critic's `action_batch_size`, or None.
    """

    def __init__(self, specs: Mapping[str, ArraySpec], size: int | None) -> None:
        shapes = [tuple(n or 0 for n in spec.shape) for spec in specs.values()]
        total, firsts = sum(map(math.prod, shapes)), {shape[:1] for shape in shapes}
        first = shapes[0][0] if len(firsts) == 1 and shapes[0] else None
        is_batched = max(map(len, shapes), default=0) > 1 if size is None else total != size
        self.batch_size = first if is_batched else None
        self.size = total // (self.batch_size or 1)
        if not all(map(all, shapes)) or size not in (None, self.size):
            found = {key: str(spec) for key, spec in specs.items()}
            raise SpecError(
                f"The model's action: expected {size or 'a fixed count of'} numbers, found {found}"
            )
        self.specs = {
            key: dataclasses.replace(spec, shape=spec.shape[bool(self.batch_size) :])
            for key, spec in specs.items()
        }

    def split(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        """Turns [..., size] into an array of [..., *shape] for each spec."""
        parts, start = {}, 0
        for key, spec in self.specs.items():
            shape = [size or 0 for size in spec.shape]
            end = start + math.prod(shape)
            parts[key] = actions[..., start:end].reshape((*actions.shape[:-1], *shape))
            start = end
        return parts
