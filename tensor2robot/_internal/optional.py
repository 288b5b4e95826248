"""What may not be installed: gin on a robot, a GPU, published models, and others' plugins."""

import pkgutil
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tensor2robot.errors import ConfigError, did_you_mean, import_extra

T = TypeVar("T")


def configurable(target: T) -> T:
    """`gin.configurable`, or nothing without gin."""
    try:
        import gin
    except ImportError:
        return target
    return gin.configurable(target)


def list_nvidia_cards() -> list[str]:
    """The driver's line for each card, such as `GPU 0: NVIDIA T4 (UUID: ...)`."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    listed = subprocess.run([program, "-L"], capture_output=True, text=True, errors="replace")
    return [line for line in listed.stdout.splitlines() if line.startswith("GPU ")]


def find_files(model: str, names: Sequence[str], owner: str, extra: str) -> list[Path]:
    """Returns the paths of a model's files, which are downloaded once if `model` is no folder.

    `owner` is the class whose argument `model` is, and `extra` installs the hub's client.
    """
    folder = Path(model).expanduser()
    if folder.is_dir() or folder.is_absolute() or model.startswith("."):
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise ConfigError(f"{owner}.model: expected {missing} in the folder {folder}")
        return [folder / name for name in names]
    hub = import_extra("huggingface_hub", extra, owner)
    try:
        return [Path(hub.hf_hub_download(model, name)) for name in names]
    except Exception as error:  # Its HTTP client's errors have no base in common.
        raise ConfigError(
            f"Cannot fetch {model!r} from Hugging Face ({error}). Copy {list(names)} to a folder, "
            f"and set {owner}.model to that."
        ) from error


def list_plugins(group: str, package: str) -> dict[str, str]:
    """Each plugin's `module` or `module:attribute`, by name, without importing any.

    Ours are the public modules of `package`. Other packages declare entry points in `group`.
    """
    from importlib import metadata  # Reading every distribution's metadata is slow.

    modules = pkgutil.iter_modules(pkgutil.resolve_name(package).__path__)
    ours = {m.name: f"{package}.{m.name}" for m in modules if not m.name.startswith("_")}
    return {point.name: point.value for point in metadata.entry_points(group=group)} | ours


def load_plugin(what: str, name: str, known: Mapping[str, str]) -> Any:
    """Imports one of `list_plugins`, or any `module:attribute`. Errors begin with `what`."""
    if name not in known and ":" not in name:
        raise ConfigError(
            f"{what}: expected one of {sorted(known)}, or module:attribute, found {name!r}."
            + did_you_mean(name, known)
        )
    try:
        return pkgutil.resolve_name(known.get(name, name))
    except (ModuleNotFoundError, AttributeError, ValueError) as error:
        raise ConfigError(f"{what} {name!r} does not import: {error}") from error
