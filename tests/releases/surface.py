"""Describes all that a user's code, gin files and scripts can name. Run it to print that as JSON.

It looks from outside, through `__all__`, gin's registry and `t2r ... --help`, so code may move.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import inspect
import json
import pkgutil
import sys
from unittest import mock

import gin

import tensor2robot

REQUIRED = "<required>"
# Subclasses override these, as the manual tells them to.
HOOKS = ("__call__", "__enter__", "__exit__", "_preprocess_fn", "_select_inference_output")


def has_estimator():
    return importlib.metadata.version("tensorflow").startswith("2.15.")


def public_modules():
    def children(name, packages):
        found = pkgutil.iter_modules(importlib.import_module(name).__path__)
        return [f"{name}.{m.name}" for m in found if m.ispkg == packages and m.name[0] != "_"]

    names = ["tensor2robot", "tensor2robot.errors", "tensor2robot.randomness"]
    names += children("tensor2robot", packages=True)
    names += children("tensor2robot.research", packages=True)
    names += [
        f"tensor2robot.utils.{name}"
        for name in ("image", "tensorspec_utils", "tfdata", "train_eval")
    ]
    names += ["tensor2robot.training.estimator"] if has_estimator() else []
    return [m for m in map(importlib.import_module, names) if hasattr(m, "__all__")]


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("tensor2robot")


def _text(default):
    if default is inspect.Parameter.empty or default is gin.REQUIRED:
        return REQUIRED
    return getattr(default, "__name__", None) or repr(default).split(" at 0x")[0]


def _arguments(functions):
    """The first function's arguments, with those that its `**kwargs` hands to the next."""
    order, defaults = [], {}
    for depth, function in enumerate(functions):
        parameters = [
            p for p in inspect.signature(function).parameters.values() if p.name != "self"
        ]
        for p in parameters:
            if depth == 0 and p.kind < p.KEYWORD_ONLY:
                order.append("*" if p.kind is p.VAR_POSITIONAL else p.name)
            is_given_by_subclass = depth > 0 and _text(p.default) == REQUIRED
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and not is_given_by_subclass:
                defaults.setdefault(p.name, _text(p.default))
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return {"order": order, "defaults": defaults}


def _class(name, cls, public):
    ours = [base for base in cls.__mro__ if is_ours(base)]
    constructors = [vars(base)["__init__"] for base in ours if "__init__" in vars(base)]
    yield (
        name,
        {
            **_arguments(constructors or ([cls] if hasattr(cls, "_fields") else [])),
            "bases": sorted({base.__name__ for base in ours[1:] if base in public}),
            "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
        },
    )
    members = {m for base in ours for m in [*vars(base), *inspect.get_annotations(base)]}
    for member in sorted(m for m in members if m[0] != "_" or m in HOOKS):
        value = getattr(cls, member, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        yield f"{name}.{member}", _arguments([value]) if is_method else {}


def _names():
    values = {f"{m.__name__}.{n}": getattr(m, n) for m in public_modules() for n in m.__all__}
    public = {value for value in values.values() if inspect.isclass(value)}
    for name, value in values.items():
        if inspect.isclass(value):
            yield from _class(name, value, public)
        else:
            yield name, _arguments([value]) if inspect.isfunction(value) else {}
    for name in tensor2robot.research.EXPERIMENTS:
        yield f"experiment {name}", {}


def _gin_names(prefix):
    """Each configurable by its shortest name, which a namesake would make ambiguous."""
    registry = gin.config._REGISTRY
    for selector, entry in sorted(registry.items()):
        if is_ours(entry.wrapped):
            yield (
                f"{prefix} {registry.minimal_selector(selector)}",
                {"denied": sorted(entry.denylist or ()), **_configurable(entry.wrapped)},
            )


def _configurable(target):
    found = next(_class("", target, ()))[1] if inspect.isclass(target) else _arguments([target])
    return {"defaults": found["defaults"]}


def _parser_of(words):
    """The parser that would answer `t2r WORDS --help`."""
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="t2r")
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        mock.patch.object(sys, "argv", ["t2r", *words, "--help"]),
        contextlib.suppress(SystemExit),
    ):
        script.load()()
    return print_help.call_args.args[0]


def _commands(*words):
    command, order, defaults = " ".join(["t2r", *words]), [], {}
    for action in _parser_of(words)._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word in action.choices:
                yield from _commands(*words, word)
            continue
        default = REQUIRED if action.required else _text(action.default)
        if not action.option_strings:
            order.append(f"{action.nargs or 1} value")
            defaults[f"argument {len(order)}"] = default
        for flag in action.option_strings:
            defaults[flag] = default
            yield (
                f"{command} {flag}",
                {"values": action.nargs, "choices": action.choices and sorted(action.choices)},
            )
    yield command, {"order": order, "defaults": defaults}


def describe():
    """Facts by name. In a process that has imported more, gin would know too much."""
    tensor2robot.parse_gin_config()
    known_without_import = {name: {} for name, _ in _gin_names("gin")}
    names = dict(_names())
    return names | known_without_import | dict(_gin_names("imported gin")) | dict(_commands())


def without_inherited(surface):
    """Leaves out the members that a public base class has in the same form."""
    classes = {name.rpartition(".")[2]: name for name, facts in surface.items() if "bases" in facts}

    def is_inherited(name):
        owner, _, member = name.rpartition(".")
        bases = surface.get(owner, {}).get("bases", ())
        return any(surface.get(f"{classes[base]}.{member}") == surface[name] for base in bases)

    return {name: facts for name, facts in surface.items() if not is_inherited(name)}


def breaks(released, today):
    """Yields a line for each way in which code written for `released` would fail `today`."""
    for name, old in released.items():
        if (new := today.get(name)) is None:
            yield f"{name} is gone"
            continue
        order, defaults = old.get("order", []), old.get("defaults", {})
        if new.get("order", [])[: len(order)] != order:
            yield f"{name} took {order} in that order, and takes {new.get('order')}"
        for argument, default in defaults.items():
            found = new.get("defaults", {}).get(argument)
            if found is None:
                yield f"{name} has lost {argument}"
            elif default not in (found, REQUIRED):
                yield f"{name}: {argument} was {default} by default, and is {found}"
        for argument, default in new.get("defaults", {}).items():
            if "defaults" in old and default == REQUIRED and argument not in defaults:
                yield f"{name} now requires {argument}"
        for fact in ("abstract", "denied"):
            if added := set(new.get(fact, ())) - set(old.get(fact, new.get(fact, ()))):
                yield f"{name}: {sorted(added)} are now {fact}"
        if lost := set(old.get("bases", ())) - set(new.get("bases", ())):
            yield f"{name} is no longer a {sorted(lost)}"
        if new.get("choices") and (lost := set(old.get("choices") or "*") - set(new["choices"])):
            yield f"{name} no longer takes {sorted(lost)}"
        if (old.get("values"), new.get("values")) not in _STILL_PARSES and (
            old.get("values") != new.get("values")
        ):
            yield f"{name} took {old['values'] or 1} values, and takes {new['values'] or 1}"


_STILL_PARSES = {(None, "+"), (None, "*"), (None, "?"), ("+", "*")}

if __name__ == "__main__":
    print(json.dumps(describe()))
