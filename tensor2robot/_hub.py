"""Finds the files of a published model, in a folder or on Hugging Face."""

from collections.abc import Sequence
from pathlib import Path

from tensor2robot.errors import ConfigError, import_extra


def find_files(model: str, names: Sequence[str], owner: str, extra: str) -> list[Path]:
    """Returns the paths of a model's files, which are downloaded once if `model` is no folder.

    Args:
      model: A folder, or the name of a repository.
      names: The files, relative to that.
      owner: The class whose argument `model` is, for messages.
      extra: The one that installs the hub's client.

    Raises:
      ConfigError: If a file is neither there nor can be fetched.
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
