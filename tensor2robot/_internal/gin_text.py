"""How two sets of bindings differ."""

from collections.abc import Mapping

from tensor2robot._internal.settings import find_changes, format_changes


def changes(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    found = find_changes(ours, theirs, "was")
    return format_changes(found) if found else ""
