"""A checkpoint belongs to the settings that trained it: what is stored, and what must agree."""

import logging
from collections.abc import Mapping
from typing import Any

from tensor2robot._internal import settings
from tensor2robot._internal.settings import KIND, UNKNOWN
from tensor2robot.checkpoints.files import Checkpoint
from tensor2robot.specs.structure import flat_specs

_log = logging.getLogger(__name__)
_BASE = "base_model"


def describe_model(model: Any, which: settings.Which = "all") -> dict[str, Any]:
    """A model's arguments, and the preprocessor, specs and layers that it made of them."""
    layers = {path: settings.describe_layer(v, which) for path, v in model.named_layers.items()}
    model = _unwrap(model)
    base = _base_of(model)
    description = settings.describe(base or model, which) | {
        "preprocessor": settings.describe((base or model).preprocessor, which),
        "feature_spec": _describe_specs((base or model).get_feature_specification("train")),
        "label_spec": _describe_specs((base or model).get_label_specification("train")),
        "named_layers": {KIND: None, **layers},
    }
    if base is None:
        return description
    # A wrapper's own preprocessor only says how tasks are laid out in records.
    return settings.describe(model, which) | {_BASE: description, "preprocessor": UNKNOWN}


def _unwrap(model: Any) -> Any:
    """Without the TPU's wrapper, which changes nothing that a checkpoint depends on."""
    return vars(model).get("t2r_model", model)


def _base_of(model: Any) -> Any:
    """The model that a meta-learning wrapper adapts, or None."""
    base = getattr(model, _BASE, None)
    wraps = getattr(model, "sample_preprocessor", 0) is getattr(base, "preprocessor", None)
    return base if wraps else None


def _describe_specs(specs: Any) -> dict[str, str]:
    return {key: f"{spec.dtype.name}{spec.shape}" for key, spec in flat_specs(specs).items()}


def find_conflicts(
    model: Any, metadata: Mapping[str, Any], checkpoint: Checkpoint
) -> dict[str, str]:
    """The settings that keep a checkpoint from being this model's, each with both values."""
    if "model" not in metadata:  # Another library wrote it.
        return {}
    if "settings" not in metadata:  # Only its class, its keys and its statistics can tell.
        is_same_class = metadata["model"].get("class") == type(model).__name__
        problems = compare_identity(model, metadata) if is_same_class else {}
        uses_statistics = model.preprocessor.needs_fit or model.preprocessor.get_state()
        if checkpoint.step and uses_statistics and not metadata.get("preprocessor"):
            problems["preprocessor"] = "trained with no statistics, now one that is fitted"
        return problems
    ours, theirs = _align(model, "fixed", metadata["settings"])
    if problems := settings.find_changes(ours, theirs):
        return problems
    given, known = settings.flatten(_align(model, "given", theirs)[0]), settings.flatten(theirs)
    for path, value in given.items():
        is_plain = isinstance(value, bool | int | float | str)
        if is_plain and path not in known and "named_layers." not in path:
            _log.warning("%s was trained before there was %s, now %r", checkpoint.path, path, value)
    return {}


def find_adjustments(model: Any, metadata: Mapping[str, Any]) -> dict[str, str]:
    """Every setting that differs from a checkpoint's, those that may included."""
    return settings.find_changes(*_align(model, "all", metadata.get("settings", UNKNOWN)))


def _align(model: Any, which: settings.Which, theirs: Any) -> tuple[Any, Any]:
    """Weights may move between a base model and its wrapper, and from a class to its subclass."""
    ours, model = describe_model(model, which), _unwrap(model)
    is_wrapper = theirs.get("preprocessor") == UNKNOWN
    if _base_of(model) is not None and not is_wrapper:
        ours, model = ours[_BASE], _base_of(model)
    elif _base_of(model) is None and is_wrapper:
        theirs = theirs[_BASE]
    if which != "all" and theirs[KIND] in (cls.__name__ for cls in type(model).__mro__):
        ours[KIND] = None
    return ours, theirs


def describe_identity(model: Any) -> dict[str, Any]:
    """A model's class and keys, which every checkpoint of ours has."""
    return {
        "class": type(model).__name__,
        "features": sorted(flat_specs(model.get_feature_specification("train"))),
        "labels": sorted(flat_specs(model.get_label_specification("train"))),
    }


def compare_identity(model: Any, metadata: Mapping[str, Any]) -> dict[str, str]:
    """How a model's class and keys differ from a checkpoint's."""
    return settings.find_changes(describe_identity(model), metadata.get("model", UNKNOWN))
