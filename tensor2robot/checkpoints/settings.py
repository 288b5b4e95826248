"""A checkpoint belongs to the settings that trained it: what is stored, and what must agree."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from tensor2robot._internal import run_folder, settings
from tensor2robot._internal.gin_text import Reference
from tensor2robot._internal.settings import KIND, UNKNOWN
from tensor2robot.checkpoints.files import Checkpoint
from tensor2robot.specs.structure import flat_specs

_log = logging.getLogger("tensor2robot")
_BASE = "base_model"


def describe_model(model: Any, which: settings.Which = "all") -> dict[str, Any]:
    """A model's arguments, and the preprocessor, specs and layers that it made of them."""
    layers = {path: settings.describe_layer(v, which) for path, v in model.named_layers.items()}
    model = _bare(model)
    base = _base_of(model)
    description = settings.describe(base or model, which) | {
        "preprocessor": settings.describe((base or model).preprocessor, which),
        "feature_spec": _specs((base or model).get_feature_specification("train")),
        "label_spec": _specs((base or model).get_label_specification("train")),
        "named_layers": {KIND: None, **layers},
    }
    if base is None:
        return description
    # A wrapper's own preprocessor only says how tasks are laid out in records.
    return settings.describe(model, which) | {_BASE: description, "preprocessor": UNKNOWN}


def _bare(model: Any) -> Any:
    """Without the TPU's wrapper, which changes nothing that a checkpoint depends on."""
    return vars(model).get("t2r_model", model)


def _base_of(model: Any) -> Any:
    """The model that a meta-learning wrapper adapts, or None."""
    base = getattr(model, _BASE, None)
    wraps = getattr(model, "sample_preprocessor", 0) is getattr(base, "preprocessor", None)
    return base if wraps else None


def _specs(specs: Any) -> dict[str, str]:
    return {key: f"{spec.dtype.name}{spec.shape}" for key, spec in flat_specs(specs).items()}


def conflicts(model: Any, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, str]:
    """The settings that keep a checkpoint from being this model's, each with both values."""
    if "model" not in metadata:  # Another library wrote it.
        return {}
    if "settings" not in metadata:
        return _conflicts_of_first_release(model, metadata, checkpoint)
    ours, theirs = _aligned(model, "fixed", metadata["settings"])
    if problems := settings.changes(ours, theirs):
        return problems
    given, known = settings.flatten(_aligned(model, "given", theirs)[0]), settings.flatten(theirs)
    for path, value in given.items():
        is_plain = isinstance(value, bool | int | float | str)
        if is_plain and path not in known and "named_layers." not in path:
            _log.warning("%s was trained before there was %s, now %r", checkpoint.path, path, value)
    return {}


def adjustments(model: Any, metadata: Mapping[str, Any]) -> dict[str, str]:
    """Every setting that differs from a checkpoint's, those that may included."""
    return settings.changes(*_aligned(model, "all", metadata.get("settings", UNKNOWN)))


def _aligned(model: Any, which: settings.Which, theirs: Any) -> tuple[Any, Any]:
    """Weights may move between a base model and its wrapper, and from a class to its subclass."""
    ours, model = describe_model(model, which), _bare(model)
    is_wrapper = theirs.get("preprocessor") == UNKNOWN
    if _base_of(model) is not None and not is_wrapper:
        ours, model = ours[_BASE], _base_of(model)
    elif _base_of(model) is None and is_wrapper:
        theirs = theirs[_BASE]
    if which != "all" and theirs[KIND] in (cls.__name__ for cls in type(model).__mro__):
        ours[KIND] = None
    return ours, theirs


def _conflicts_of_first_release(
    model: Any, metadata: Mapping[str, Any], checkpoint: Checkpoint
) -> dict[str, str]:
    """Its checkpoints have only a class, keys and statistics. A gin config may lie beside them."""
    problems = {}
    preprocessor, stored = model.preprocessor, metadata["model"]
    is_fitted = bool(metadata.get("preprocessor"))
    if checkpoint.step and not is_fitted and (preprocessor.needs_fit or preprocessor.get_state()):
        problems["preprocessor"] = "trained with no statistics, now one that is fitted to the data"
    if stored.get("class") != type(model).__name__:
        _log.warning(
            "%s was trained by a %s, and does not record its settings",
            checkpoint.path,
            stored.get("class"),
        )
        return problems
    problems |= settings.changes(identity(model), stored)
    bindings = run_folder.read_config(os.path.dirname(checkpoint.path), checkpoint.step)
    theirs = _from_gin(bindings, bindings.get("train_eval_model.t2r_model"), "")
    if settings.is_object(theirs) and theirs[KIND] == stored["class"]:
        for path, new, old in settings.differences(describe_model(model, "fixed"), theirs):
            # Gin has an argument as it was given, before any None or name was resolved.
            if type(new) is type(old) or {type(new), type(old)} == {int, float}:
                problems[path] = settings.change(new, old)
    return problems


def identity(model: Any) -> dict[str, Any]:
    """A model's class and keys, which every release stores."""
    return {
        "class": type(model).__name__,
        "features": sorted(flat_specs(model.get_feature_specification("train"))),
        "labels": sorted(flat_specs(model.get_label_specification("train"))),
    }


def _from_gin(bindings: Mapping[str, Any], value: Any, scope: str) -> Any:
    """What `describe_model` would say of a value in an operative config, as far as that shows."""
    if isinstance(value, list | tuple):
        return [_from_gin(bindings, item, scope) for item in value]
    if isinstance(value, dict):
        return {str(key): _from_gin(bindings, item, scope) for key, item in value.items()}
    if not isinstance(value, Reference):
        return value
    if value.startswith("%"):
        return _from_gin(bindings, bindings[value[1:]], scope) if value[1:] in bindings else UNKNOWN
    own_scope, _, name = value[1:].removesuffix("()").rpartition("/")
    scope, kind = f"{own_scope}/" if own_scope else scope, name.rpartition(".")[2]
    if not kind[0].isupper():
        return UNKNOWN  # Only calling a function would show what it returns.
    arguments = {
        key.rpartition(".")[2]: _from_gin(bindings, item, scope)
        for key, item in bindings.items()
        if key.rpartition(".")[0] == scope + name
    }
    arguments |= dict.fromkeys(("feature_spec", "label_spec"), UNKNOWN)
    return {KIND: kind, **arguments, "preprocessor": arguments.get("preprocessor_cls")}
