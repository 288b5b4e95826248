"""Running policies in Gymnasium environments, to collect data and to score them."""

from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

if TYPE_CHECKING:
    from tensor2robot.rollouts.statistics import summarize

__all__ = [
    "summarize",
]

__getattr__, __dir__ = lazy_exports(__name__)
