from .array_spec import ArraySpec
from .exporting import export_model
from .versions import list_versions, prune_versions

__all__ = ["ArraySpec", "export_model", "list_versions", "prune_versions"]
