"""HDF5 files of robomimic, robosuite, LIBERO and ALOHA, and others laid out like them."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensor2robot.data.importers import files
from tensor2robot.data.importers.actions import follows
from tensor2robot.data.importers.episode import Episode, as_text, is_action, note
from tensor2robot.data.importers.files import Rows
from tensor2robot.data.importers.streams import holds_measurements
from tensor2robot.data.pictures import decode_frame, peek_image
from tensor2robot.errors import DataError, import_extra
from tensor2robot.specs.description import Part

_EPISODE = re.compile(r"(demo|traj|trajectory|episode|ep|rollout|trial|)[_-]?\d+", re.IGNORECASE)
_ALOHA_JOINTS = "observations/qpos"


def recognizes(path: Path) -> bool:
    return any(map(_is_hdf5, files.walk(path)))


def read_episodes(
    source: files.Sources,
    swap_red_blue: bool | None = None,
    observed_after_action: bool | None = None,
) -> Iterator[Episode]:
    """HDF5 from robomimic, robosuite, LIBERO or ALOHA.

    Args:
      source: Files, or folders of them.
      swap_red_blue: Whether compressed frames hold blue where red belongs. By default only ALOHA's
        do, since it gives RGB to OpenCV's encoder.
      observed_after_action: Whether each row of obs/ is what followed that row's action, and so
        belongs with the next. By default only LIBERO's is.
    """
    h5py = import_extra("h5py", "hdf5", "Reading HDF5")
    found = files.find(source, _is_hdf5, "HDF5 files (.hdf5 or .h5)")
    files.note_holes(found.values())
    for path, task in files.name_tasks(found).items():
        name = found[path]
        try:
            with h5py.File(path, "r") as file:
                is_aloha = "compress_len" in file or bool(np.any(file.attrs.get("compress")))
                reader = _File(h5py, file, path, name if len(found) > 1 else "", task)
                for episode in reader.episodes(observed_after_action):
                    is_swapped = is_aloha if swap_red_blue is None else swap_red_blue
                    yield _swap_red_and_blue(episode) if is_swapped else episode
        except (OSError, RuntimeError, KeyError) as error:  # h5py's three for damage.
            note(f"left out {name}, from where it is not whole HDF5 ({error})")


def _is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in (".hdf5", ".h5", ".hdf") and not path.is_dir()


class _File:
    def __init__(self, h5py: Any, file: Any, path: Path, name: str, task: str) -> None:
        self._h5py, self._file, self._path, self._name = h5py, file, path, name
        self._task = task

    def episodes(self, observed_after_action: bool | None) -> Iterator[Episode]:
        top = self._members(self._file)
        home = top["data"] if isinstance(top.get("data"), self._h5py.Group) else self._file
        facts, prefix = _attributes(self._file) | _attributes(home), self._name and f"{self._name}:"
        groups = self._episode_groups(top if home is self._file else self._members(home), home)
        if not groups:
            yield from self._whole_file(facts, prefix)
            return
        files.note_holes(prefix + name for name in groups)
        others = [name for name in top if name not in ("data", "mask")]
        for name in others + ([] if home is self._file else [f"data/{n}" for n in home]):
            if name.removeprefix("data/") not in groups:
                note(f"left out {name} (it is in no episode)")
        splits = self._splits(top.get("mask"), groups, prefix)
        for name in sorted(groups, key=files.natural_order):
            streams, context = self._contents(groups[name])
            episode = Episode(files.cut_to_one_length(streams, prefix + name), name=prefix + name)
            own = _attributes(groups[name]) | streams | context
            episode = episode.replace(context=context, splits=splits.get(name, ()))
            is_late = observed_after_action
            if is_late or (is_late is None and _is_observed_late(episode.steps, facts)):
                episode = _pair_with_next_action(episode)
            yield _describe(episode, own, facts, self._task)

    def _episode_groups(self, members: Mapping[str, Any], home: Any) -> dict[str, Any]:
        """Those named like demo_3, and under data/ any that has actions."""
        return {
            name: member
            for name, member in members.items()
            if isinstance(member, self._h5py.Group)
            and (_EPISODE.fullmatch(name) or (home.name != "/" and any(map(is_action, member))))
        }

    def _whole_file(self, facts: Mapping[str, Any], prefix: str) -> Iterator[Episode]:
        streams, context = self._contents(self._file)
        streams.pop("compress_len", None)  # ALOHA's lengths of its frames, which the frames show.
        ends = _episode_ends(streams)
        if ends is None:
            name = self._name or self._path.name
            parts = [Episode(files.cut_to_one_length(streams, name), name=name)]
        else:
            streams = {key.removeprefix("data/"): rows for key, rows in streams.items()}
            parts = [episode for _, episode in files.split_at(streams, ends, prefix)]
        task = self._path.absolute().parent.name if ends is None else self._task
        for episode in parts:
            own = {**streams, **episode.steps, **context}
            yield _describe(episode.replace(context=context), own, facts, task)

    def _members(self, group: Any) -> dict[str, Any]:
        """A group's own members. Links and outside storage could reach any file on the machine."""
        members = {}
        for name in group:
            is_own = isinstance(group.get(name, getlink=True), self._h5py.HardLink)
            member: Any = group[name] if is_own else None
            is_dataset = isinstance(member, self._h5py.Dataset)
            if not is_own or (is_dataset and (member.external or member.is_virtual)):
                note(f"left out {name} (a link, or data in another file, which is not followed)")
            elif is_dataset or isinstance(member, self._h5py.Group):
                members[name] = member
        return members

    def _datasets(self, group: Any, above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
        for name, member in self._members(group).items():
            if isinstance(member, self._h5py.Dataset):
                yield name, member
            elif member not in (*above, group):
                for key, dataset in self._datasets(member, (*above, group)):
                    yield f"{name}/{key}", dataset

    def _contents(self, group: Any) -> tuple[dict[str, Rows], dict[str, Any]]:
        """The streams under a group, and its single values."""
        streams, context = {}, {}
        for key, dataset in self._datasets(group):
            dtype = dataset.dtype
            if dataset.shape is None or dtype.names or self._h5py.check_ref_dtype(dtype):
                note(f"no {key} (it holds records, references or nothing)")
            elif dataset.shape:
                streams[key] = Rows.of(dataset)
            elif dtype.kind == "V":
                note(f"no {key} (it holds opaque bytes, which are never unpickled)")
            else:
                context[key] = dataset[()]
        return streams, context

    def _splits(self, masks: Any, groups: Mapping[str, Any], prefix: str) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {}
        for split, dataset in self._datasets(masks) if isinstance(masks, self._h5py.Group) else ():
            for name in dict.fromkeys(map(as_text, np.ravel(dataset[()]))):
                splits.setdefault(name, []).append(split)
                if name not in groups:
                    note(f"no data, though the mask {split} names it", prefix + name)
        for name, own in splits.items():
            if "train" in own and (others := {"valid", "val", "test"}.intersection(own)):
                note(f"in the splits train and {min(others)} at once", prefix + name)
        return splits


def _episode_ends(streams: dict[str, Rows]) -> np.ndarray | None:
    """Where episodes end, if the file holds several in a row, as Diffusion Policy and D4RL do."""
    for key in ("meta/episode_ends", "episode_ends"):
        if key in streams:
            return np.array(streams.pop(key))
    if "terminals" not in streams or "timeouts" not in streams:
        return None
    is_last = np.logical_or(streams["terminals"], streams["timeouts"])
    return np.union1d(np.flatnonzero(is_last) + 1, [len(is_last)])


def _attributes(group: Any) -> dict[str, Any]:
    """A group's attributes, with those that hold JSON opened up into keys such as `a.b`."""
    facts, waiting = {}, [(name, group.attrs[name]) for name in group.attrs]
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, str | bytes) and as_text(value[:1]) == "{":
            with contextlib.suppress(ValueError):
                value = json.loads(value)
        if isinstance(value, dict):
            waiting += [(f"{name}.{key}", inner) for key, inner in value.items()]
        elif value is not None:
            facts[name] = value
    return facts


def _describe(
    episode: Episode, own: Mapping[str, Any], facts: Mapping[str, Any], task: str
) -> Episode:
    """Adds the task and the rate, from the episode's own values or else the file's."""

    def fact(*names: str) -> Any:
        return next((v for k, v in sorted(facts.items()) if k.rpartition(".")[2] in names), None)

    if as_text(facts.get("macros_image_convention")) == "opengl":
        note(
            "the frames are upside down, as the simulator gives them. openpi's LIBERO client turns "
            "them by 180 degrees: to serve it, import with --turn 180"
        )
    task = (
        files.find_instruction(own)
        or files.find_instruction(facts)
        or as_text(fact("env", "env_name") or task)
    )
    fps = fact("control_freq", "fps", "frame_rate")
    context = {key: value for key, value in episode.context.items() if key != "task"}
    is_rate = isinstance(fps, int | float | np.number) and fps > 0
    if quoted := re.fullmatch(r'"([^"]*)"', task):  # As LIBERO stores its instructions.
        task = quoted[1]
    rate = float(fps) if is_rate else None
    return episode.replace(task=task, fps=rate, context=context, parts=_find_targets(episode))


def _read_vectors(steps: Mapping[str, Any], *keys: str) -> list[np.ndarray]:
    """Returns these streams as [steps, floats], or none if one is absent or something else."""
    with contextlib.suppress(DataError, KeyError, ValueError):  # The writer reports damage.
        vectors = [np.array(steps[key]) for key in keys]
        if all(vector.ndim == 2 and vector.dtype.kind == "f" for vector in vectors):
            return vectors
    return []


def _find_targets(episode: Episode) -> dict[str, list[Part]]:
    """ALOHA's actions are targets for its joints. Others who use its layout may store changes."""
    vectors = _read_vectors(episode.steps, _ALOHA_JOINTS, "action")
    if not vectors or not follows(*vectors):
        return {}
    return {"action": [Part(vectors[1].shape[1], control="target", observation=_ALOHA_JOINTS)]}


def _is_observed_late(steps: Mapping[str, Any], facts: Mapping[str, Any]) -> bool:
    """Whether each row's observation follows its action, as in LIBERO's files.

    Their `states` (the time, and then the joints) precede the action, so the values tell. Copies
    that were rendered again, with the observation first, keep LIBERO's keys.
    """
    if vectors := _read_vectors(steps, "states", "obs/joint_states"):
        states, joints = vectors
        states = states[:, 1 : 1 + joints.shape[1]]
        if states.shape == joints.shape and len(joints) > 1:
            late, early = (np.abs(joints[:-1] - s).mean() for s in (states[1:], states[:-1]))
            if min(late, early) < 0.5 * max(late, early):
                return bool(late < early)
    return "bddl_file_name" in facts or "problem_info.problem_name" in facts


def _pair_with_next_action(episode: Episode) -> Episode:
    note(
        "paired each observation with the next row's action, and left out the first action "
        "(--no-observed_after_action keeps the rows)"
    )
    steps = {
        key: rows[:-1] if key.startswith("obs/") or key == "robot_states" else rows[1:]
        for key, rows in episode.steps.items()
    }
    return episode.replace(steps=steps)


def _swap_red_and_blue(episode: Episode) -> Episode:
    """Decodes the compressed colour frames, which OpenCV encoded from RGB and took for BGR."""
    steps = dict(episode.steps)
    for key, rows in episode.steps.items():
        with contextlib.suppress(DataError, IndexError):  # The writer meets these too, and says so.
            info = peek_image(rows[0]) if isinstance(rows[0], bytes) else None
            if info and info.shape[2] == 3 and not holds_measurements(key, np.empty(info.shape)):
                note(f"swapped red and blue in {key} (--no-swap_red_blue keeps the bytes)")
                steps[key] = (functools.partial(_decode_swapped, bytes(data)) for data in rows)
    return episode.replace(steps=steps)


def _decode_swapped(data: bytes) -> np.ndarray:
    return decode_frame(data)[..., ::-1]
