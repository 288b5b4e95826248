from .arrays import ArraySpec
from .bundle import Bundle
from .exporting import export_model
from .manifest import Manifest
from .runtime import Export, Runtime
from .signatures import Signature
from .versions import list_versions, prune_versions

__all__ = [
    "ArraySpec",
    "Bundle",
    "Export",
    "Manifest",
    "Runtime",
    "Signature",
    "export_model",
    "list_versions",
    "prune_versions",
]
