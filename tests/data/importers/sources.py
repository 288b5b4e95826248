"""Small data sets, written with each format's own library as its own tools write them."""

import codecs
import io
import json

import numpy as np
import pytest
from PIL import Image

from tensor2robot import data
from tensor2robot.bin import t2r
from tensor2robot.data.framing import verified_records
from tensor2robot.data.sources import find_record_files
from tensor2robot.data.storage import to_message

LENGTHS = (3, 5)
RED = np.full((16, 24, 3), (200, 30, 60), np.uint8)
SECOND = 10**9


def pixels(height=12, width=16, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def encoded(array, image_format="PNG"):
    Image.fromarray(array).save(buffer := io.BytesIO(), image_format)
    return buffer.getvalue()


def messages(folder):
    return [to_message(r) for file in find_record_files(folder) for r in verified_records(file)]


def imported(importer, source, out, *flags):
    """Runs the command, and returns the episodes that it wrote."""
    assert t2r.run(["import", importer, str(source), "--out", str(out), *map(str, flags)]) == 0
    return list(data.load_episodes(out))


def write_images(root):
    names = ["b/1.png", "a/ü x/2.PNG", "a/ü x/1.png", "__MACOSX/b/._1.png", "cover.png"]
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(pixels(seed=seed)))
    (root / "b" / "notes.txt").write_text("Not an image")
    return root


def write_robomimic(path, count=12):
    """Demonstration n has n + 2 steps, and each of its actions is [n, step / 3]."""
    with pytest.importorskip("h5py").File(path, "w") as file:
        settings = {"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": 20}}
        file.create_group("data").attrs["env_args"] = json.dumps(settings)
        for n in range(count):
            demo, steps = file.create_group(f"data/demo_{n}"), np.arange(n + 2)
            demo.attrs.update(num_samples=n + 2, model_file="<mujoco/>")
            demo["actions"] = np.stack([0 * steps + n, steps / 3], 1)
            demo["dones"] = (steps == n + 1).astype(int)
            demo["obs/robot0_eef_pos"] = np.sin(steps[:, None] + np.arange(3) + n)
            frames = [pixels(seed=step) for step in steps]
            demo.create_dataset("obs/agentview_image", data=frames, compression="gzip")
        file["mask/train"] = np.array([f"demo_{n}" for n in range(count) if n % 5], "S")
        file["mask/valid"] = np.array([f"demo_{n}" for n in range(0, count, 5)], "S")
    return path


def write_aloha(folder, numbers=(0, 1), is_compressed=True):
    """Every frame is `RED`, and every action is its episode's number."""
    folder.mkdir(parents=True, exist_ok=True)
    for n in numbers:
        with pytest.importorskip("h5py").File(folder / f"episode_{n}.hdf5", "w") as file:
            file.attrs.update(sim=False, compress=is_compressed)
            file["action"] = np.full((4, 14), n, np.float32)
            file["observations/qpos"] = np.arange(56, dtype=np.float32).reshape(4, 14)
            frames = np.stack([RED] * 4)
            if is_compressed:  # OpenCV's encoder takes its input for BGR.
                jpeg = np.frombuffer(encoded(RED[..., ::-1].copy(), "JPEG"), np.uint8)
                frames = np.stack([np.pad(jpeg, (0, 37))] * 4)
                file["compress_len"] = np.full((1, 4), len(jpeg), np.float32)
            file["observations/images/cam_high"] = frames
    return folder


def write_zarr(path, version=2, ends=(3, 8), chunk=2, **streams):
    """Row n of `action` is [n + 1, -n - 1]."""
    zarr = pytest.importorskip("zarr", minversion="3")
    store = zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else str(path)
    root, rows = zarr.open_group(store, mode="w", zarr_format=version), np.arange(1, 9)
    groups = {
        "data": {"action": np.stack([rows, -rows], 1).astype(np.float32), **streams},
        "meta": {"episode_ends": np.array(ends)},
    }
    for name, arrays in groups.items():
        group = root.create_group(name)
        for key, array in arrays.items():
            group.create_array(key, data=array, chunks=(chunk, *array.shape[1:]))
    root.store.close()
    return path


class Bag:
    """Collects messages, and writes them as "bag" (ROS 1), "sqlite3" or "mcap"."""

    def __init__(self, storage="bag", **definitions):
        typesys = pytest.importorskip("rosbags.typesys")
        self._storage, self._messages = storage, []
        stores = typesys.Stores
        self._types = typesys.get_typestore(
            stores.ROS1_NOETIC if storage == "bag" else stores.ROS2_HUMBLE
        )
        for name, text in definitions.items():
            self._types.register(typesys.get_types_from_msg(text, f"lab/msg/{name}"))

    def make(self, kind, **fields):
        kind = kind.replace("/", "/msg/")
        if "header" in dict(self._types.fielddefs[kind][1]):
            stamp = self.make("builtin_interfaces/Time", sec=0, nanosec=0)
            sequence = {"seq": 0} if self._storage == "bag" else {}
            fields["header"] = self.make("std_msgs/Header", stamp=stamp, frame_id="", **sequence)
        return self._types.types[kind](**fields)

    def add(self, topic, seconds, kind, **fields):
        time = 1_700_000_000 * SECOND + round(seconds * SECOND)
        self._messages.append((time, topic, self.make(kind, **fields)))

    def add_joints(self, seconds, topic="/joint_states", **positions):
        values, none = np.array(list(positions.values()), float), np.zeros(0)
        fields = {"name": list(positions), "position": values, "velocity": none, "effort": none}
        self.add(topic, seconds, "sensor_msgs/JointState", **fields)

    def add_image(self, topic, seconds, array, encoding, padding=0):
        rows = np.pad(
            np.ascontiguousarray(array).view(np.uint8).reshape(len(array), -1),
            [(0, 0), (0, padding)],
        )
        fields = {"height": len(array), "width": array.shape[1], "step": rows.shape[1]}
        fields |= {"encoding": encoding, "is_bigendian": int(array.dtype.byteorder == ">")}
        self.add(topic, seconds, "sensor_msgs/Image", data=rows.ravel(), **fields)

    def add_compressed(self, topic, seconds, content, words):
        values = np.frombuffer(content, np.uint8)
        self.add(topic, seconds, "sensor_msgs/CompressedImage", format=words, data=values)

    def write(self, path):
        from rosbags import rosbag1, rosbag2

        path.parent.mkdir(parents=True, exist_ok=True)
        if self._storage == "bag":
            writer, serialize = (
                rosbag1.Writer(path := path.with_suffix(".bag")),
                self._types.serialize_ros1,
            )
        else:
            plugin = rosbag2.StoragePlugin[self._storage.upper()]
            writer, serialize = (
                rosbag2.Writer(path, version=9, storage_plugin=plugin),
                self._types.serialize_cdr,
            )
        connections = {}
        with writer:
            for time, topic, message in sorted(self._messages, key=lambda item: item[0]):
                kind = message.__msgtype__
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, kind, typestore=self._types)
                writer.write(connections[topic], time, serialize(message, kind))
        return path


def write_bag(path, storage="bag", start=0.0):
    """One second of joints at 10 Hz, whose elbow is the time, and of a camera at 5 Hz."""
    bag = Bag(storage)
    for step in range(10):
        bag.add_joints(start + step / 10, wrist=-step, elbow=start + step / 10)
    for step in range(5):
        bag.add_image("/camera", start + step / 5, pixels(seed=step), "rgb8")
    return bag.write(path)


def write_video(path, levels, depth_format=None):
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "ffv1" if depth_format else "mpeg4", rate=10, options={"g": "2"}
        )
        stream.height, stream.width, stream.pix_fmt = 16, 32, depth_format or "yuv420p"
        for level in levels:
            if depth_format:
                frame = av.VideoFrame(32, 16, depth_format)
                for plane in frame.planes:
                    plane.update(np.full(plane.buffer_size // 2, level, "<u2").tobytes())
            else:
                frame = av.VideoFrame.from_ndarray(np.full((16, 32, 3), level, np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_lerobot(root, version):
    """Two episodes. Frame n of the data set has the state [n, -n] and the grey level 30 n."""
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def table(name, rows):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(arrow.Table.from_pylist(rows), root / name)

    def text(name, *objects):
        lines = "".join(json.dumps(item, ensure_ascii=False) + "\r\n" for item in objects)
        (root / name).write_bytes(codecs.BOM_UTF8 + lines.encode())

    places = [(e, frame) for e, length in enumerate(LENGTHS) for frame in range(length)]
    rows = [
        {"state": [n, -1.0 * n], "timestamp": f / 10, "episode_index": e, "task_index": e}
        | {"wrist": {"bytes": encoded(pixels(seed=n))}}
        for n, (e, f) in enumerate(places)
    ]
    tasks = [{"task_index": 0, "task": "öffnen"}, {"task_index": 1, "task": "close"}]
    episodes = [{"episode_index": e, "length": length} for e, length in enumerate(LENGTHS)]
    (root / "meta").mkdir(parents=True)
    if version == "v2.1":
        name = "{episode_index}"
        text("meta/tasks.jsonl", *tasks)
        text("meta/episodes.jsonl", *episodes)
        for e, frames in enumerate((range(3), range(3, 8))):
            table(f"data/{e}.parquet", [rows[n] for n in frames])
            write_video(root / f"videos/top/{e}.mp4", [30 * n for n in frames])
    else:
        name = "{chunk_index}{file_index}"
        files = {f"{k}/{i}_index": 0 for k in ("data", "videos/top") for i in ("chunk", "file")}
        starts = [{"videos/top/from_timestamp": start} for start in (0.0, 0.3)]
        table("meta/tasks.parquet", tasks)
        table("meta/episodes/0/0.parquet", [episodes[e] | files | starts[e] for e in range(2)])
        table("data/00.parquet", rows)
        write_video(root / "videos/top/00.mp4", range(0, 240, 30))
    features = {
        "state": {"dtype": "float32", "shape": [2]},
        "top": {"dtype": "video", "shape": [3, 16, 32]},
        "wrist": {"dtype": "image", "shape": [12, 16, 3]},
    }
    paths = {"data_path": f"data/{name}.parquet", "video_path": f"videos/{{video_key}}/{name}.mp4"}
    info = {"codebase_version": version, "fps": 10, "total_episodes": 2, "features": features}
    text("meta/info.json", info | paths)
    return root
