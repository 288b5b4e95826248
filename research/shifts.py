"""Changes to what a policy senses that training never had. Its demonstrations are spared."""

import collections
from typing import Any

import gin
import numpy as np

DIM = 0.6  # What is left of the light.


class _Shifted:
    def __init__(self, policy: Any) -> None:
        self._policy = policy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)


@gin.configurable
class InDimLight(_Shifted):
    """A policy whose `image` is 40% darker."""

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        return self._policy.sample_action(observation | {"image": dim(observation["image"])})


@gin.configurable
class Late(_Shifted):
    """A policy whose observations are `steps` old, as over a slow link."""

    def __init__(self, policy: Any, steps: int = 4) -> None:
        super().__init__(policy)
        self._seen: collections.deque[Any] = collections.deque(maxlen=steps + 1)

    def reset(self) -> None:
        self._seen.clear()
        getattr(self._policy, "reset", lambda: None)()

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        self._seen.append(observation)
        return self._policy.sample_action(self._seen[0])


def dim(image: np.ndarray) -> np.ndarray:
    """A uint8 picture in that light."""
    return (DIM * image + 0.5).astype(np.uint8)
