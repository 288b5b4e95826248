"""A dict that is flat and hierarchical at once."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from tensor2robot.errors import MissingKeyError, SpecError, did_you_mean


class TensorSpecStruct(dict[str, Any]):
    """Holds specs or tensors under `a/b/c` paths, in insertion order.

    >>> struct = TensorSpecStruct(state={"joints": 1})
    >>> state = struct.state  # A live view: changes show on both sides.
    >>> state.gripper = 2
    >>> struct["state/gripper"], struct.keys()
    (2, ['state/joints', 'state/gripper'])

    Assigning a dict or a named tuple merges its leaves under the key; anything else, a list too, is
    a leaf. `in` and `get` see leaves only.

    Args:
      *args: As in `dict`: a mapping, or pairs of key and value.
      **kwargs: More entries.
    """

    # TensorFlow reads a dict's storage from C++, past any override. So a view holds real entries,
    # and every change goes to the root, which repeats it in the views that are still in use.
    __slots__ = ("__weakref__", "_prefix", "_root", "_views")
    _root: TensorSpecStruct | None
    _prefix: str
    _views: weakref.WeakValueDictionary[str, TensorSpecStruct]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._root, self._prefix, self._views = None, "", weakref.WeakValueDictionary()
        self.update(*args, **kwargs)

    def __missing__(self, key: str) -> TensorSpecStruct:
        prefix = f"{key}/"
        leaves = {k.removeprefix(prefix): v for k, v in self.items() if k.startswith(prefix)}
        if not leaves:
            known = {*self, *(path.split("/")[0] for path in self)}
            raise MissingKeyError(
                f"No {self._prefix + str(key)!r} in a struct with {self.keys()}."
                + did_you_mean(str(key), known)
            )
        root = self if self._root is None else self._root
        view = TensorSpecStruct(leaves)
        view._root, view._prefix = root, self._prefix + prefix
        return root._views.setdefault(view._prefix, view)

    def _holders(self, key: str) -> list[tuple[TensorSpecStruct, str]]:
        """The root and each view that shows this struct's `key`, with the key it has there."""
        root = self if self._root is None else self._root
        path = self._prefix + key
        views = [(v, path.removeprefix(p)) for p, v in root._views.items() if path.startswith(p)]
        return [(root, path), *views]

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise SpecError(f"A struct's keys are strings, found {key!r}")
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            value = value._asdict()
        if not isinstance(value, Mapping):
            for holder, path in self._holders(key):
                dict.__setitem__(holder, path, value)
        elif not value:
            raise SpecError(f"Cannot assign an empty dict or struct to {key!r}: it has no leaves")
        else:
            for child, leaf in list(value.items()):
                self[f"{key}/{child}"] = leaf

    def __delitem__(self, key: str) -> None:
        for leaf in [key] if key in self else [f"{key}/{child}" for child in self[key]]:
            for holder, path in self._holders(leaf):
                dict.__delitem__(holder, path)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        if key in TensorSpecStruct.__slots__:
            object.__setattr__(self, key, value)
        elif hasattr(TensorSpecStruct, key):
            raise SpecError(f"{key!r} is a method of the struct; set it with struct[{key!r}]")
        else:
            self[key] = value

    def __delattr__(self, key: str) -> None:
        del self[key]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *{path.split("/")[0] for path in self}]

    def keys(self) -> list[str]:  # type: ignore[override]
        return list(super().keys())

    def values(self) -> list[Any]:  # type: ignore[override]
        return list(super().values())

    def items(self) -> list[tuple[str, Any]]:  # type: ignore[override]
        return list(super().items())

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: str, *default: Any) -> Any:
        if default and key not in self:
            return default[0]
        value = self[key] if key in self else self[key].copy()
        del self[key]
        return value

    def popitem(self) -> tuple[str, Any]:
        if not self:
            raise MissingKeyError("The struct is empty")
        key = next(reversed(self))
        return key, self.pop(key)

    def clear(self) -> None:
        for key in self.keys():
            del self[key]

    def copy(self) -> TensorSpecStruct:
        """Returns a shallow copy that is tied to no other struct."""
        return TensorSpecStruct(self)

    def to_dict(self) -> dict[str, Any]:
        """Returns a flat, shallow dict."""
        return dict(self)

    def to_proto(self) -> Any:
        """Returns the TF1 library's message of these specs, which does not keep their order."""
        from tensor2robot.specs import protos, tensor_spec

        to_spec = tensor_spec.ExtendedTensorSpec.to_spec
        return protos.TensorSpecStruct(
            key_value={k: to_spec(v).to_proto() for k, v in self.items()}
        )

    @classmethod
    def from_proto(cls, tensor_spec_struct_proto: Any) -> TensorSpecStruct:
        """Returns the specs, sorted, of the TF1 library's message `tensor_spec_struct_proto`."""
        from tensor2robot.specs.tensor_spec import ExtendedTensorSpec

        specs = tensor_spec_struct_proto.key_value
        return cls((key, ExtendedTensorSpec.from_proto(specs[key])) for key in sorted(specs))

    @classmethod
    def from_serialized_proto(cls, serialized_tensor_spec_struct_proto: bytes) -> TensorSpecStruct:
        """Returns the specs that the bytes `serialized_tensor_spec_struct_proto` hold."""
        from tensor2robot.specs import protos

        return cls.from_proto(
            protos.TensorSpecStruct.FromString(serialized_tensor_spec_struct_proto)
        )

    def __or__(self, other: Any) -> TensorSpecStruct:  # type: ignore[override]
        return TensorSpecStruct({**self, **other})

    def __ior__(self, other: Any) -> TensorSpecStruct:  # type: ignore[override]
        self.update(other)
        return self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TensorSpecStruct) and self.keys() != other.keys():
            return False
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.items(),)

    def __repr__(self) -> str:
        return f"TensorSpecStruct({super().__repr__()})"
