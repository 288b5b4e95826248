"""What a TensorFlow graph calls an input, since it cannot take every key. Needs no TensorFlow."""

import collections
import keyword
import re
import urllib.parse
from collections.abc import Iterable

_ESCAPED = "escaped."


def graph_names(keys: Iterable[str]) -> dict[str, str]:
    """Maps each key to itself where it can, and `joint:0` to `escaped.joint_3a0`.

    TensorFlow makes both a node and a lower-case Python parameter of each name.
    """
    parameters = {key: re.sub(r"\W", "_", key).lower() for key in keys}
    counts = collections.Counter(parameters.values())

    def name(key: str, parameter: str) -> str:
        is_node = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_./-]*(?<!/)", key)
        is_reserved = keyword.iskeyword(key) or keyword.iskeyword(parameter) or parameter == "self"
        if is_node and not is_reserved and counts[parameter] == 1 and not key.startswith(_ESCAPED):
            return key
        safe = re.sub(rb"[^a-z0-9]", lambda match: b"_%02x" % match[0][0], key.encode())
        return _ESCAPED + safe.decode()

    return {key: name(key, parameter) for key, parameter in parameters.items()}


def key_of(name: str) -> str:
    """The inverse of `graph_names`."""
    if not name.startswith(_ESCAPED):
        return name
    return urllib.parse.unquote(name.removeprefix(_ESCAPED).replace("_", "%"))
