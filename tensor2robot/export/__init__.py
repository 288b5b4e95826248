"""Writes a model as a SavedModel or a LiteRT file that carries its specs and preprocessing."""

from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

if TYPE_CHECKING:
    from tensor2robot.export.array_spec import ArraySpec
    from tensor2robot.export.exporting import export_model
    from tensor2robot.export.versions import list_versions, prune_versions

__all__ = ["ArraySpec", "export_model", "list_versions", "prune_versions"]

__getattr__, __dir__ = lazy_exports(__name__)
