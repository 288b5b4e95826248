"""What a robot that has openpi's client sees."""

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.errors import ConfigError
from tensor2robot.specs import Camera, Description, EpisodeWindow, Part
from tests.support.served import STATE, Toy, array, plain_client

IMAGE = {"shape": [4, 5, 3], "dtype": "uint8"}
PIXELS = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
TWO_LABELS = {"joints": {"shape": [2]}, "gripper": {"shape": [1]}}


def zeros(batch):
    return {"inference_output": np.zeros((1, 2), np.float32)}


def two_parts(batch):
    gripper = batch["state"][:, :1] * 10
    return {"joints": batch["state"], "gripper": gripper, "inference_output": gripper}


def test_a_plain_client_gets_the_tasks_chunk_with_timings(serve, kernel):
    task = t2r.load_predictor(kernel.first).adapt_to_episodes(kernel.left)
    expected = task.predict(kernel.query)
    with plain_client(serve(task)) as client:
        observation = {"observation/state": array(kernel.query["state"], "<f8"), "prompt": "go"}
        first, second = client.infer(observation), client.infer(observation)
    assert client.metadata["action_horizon"] == 3
    np.testing.assert_array_equal(first["actions"], expected["inference_output"])
    assert first["novelty"] == expected["novelty"]
    assert first["policy_timing"].keys() == first["server_timing"].keys() == {"infer_ms"}
    assert second["server_timing"].keys() == {"infer_ms", "prev_total_ms"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openpis_own_client_and_chunk_broker_work_unchanged(serve, kernel, monkeypatch):
    library = pytest.importorskip("openpi_client.websocket_client_policy")
    from openpi_client.action_chunk_broker import ActionChunkBroker

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    task = t2r.load_predictor(kernel.first).adapt_to_episodes(kernel.left)
    client = library.WebsocketClientPolicy(serve(task, key="secret").url, api_key="secret")
    broker = ActionChunkBroker(client, client.get_server_metadata()["action_horizon"])
    observation = {"observation/state": kernel.query["state"], "count": np.int32(3), "prompt": ""}
    actions = [broker.infer(observation)["actions"] for _ in range(6)]
    chunk = task.predict(kernel.query)["inference_output"]
    np.testing.assert_array_equal(actions, [*chunk, *chunk])
    with pytest.raises(RuntimeError, match="state: missing"):
        client.infer({"prompt": "go"})


def test_droids_keys_reach_the_model(serve):
    features = {"wrist": IMAGE, "gripper_position": {"shape": [1]}}
    toy = Toy(zeros, features | {"words": {"shape": [], "dtype": "string"}})
    server = serve(toy, rename={"observation/wrist_image_left": "wrist"})
    observation = {
        "observation/wrist_image_left": array(PIXELS, "|u1"),
        "observation/gripper_position": {b"__npgeneric__": True, b"data": 0.5, b"dtype": "<f4"},
        "prompt": "öffne",
    }
    with plain_client(server) as client:
        assert client.infer(observation)["actions"].shape == (1, 2)
    np.testing.assert_array_equal(toy.calls[-1]["wrist"], [PIXELS])
    assert toy.calls[-1]["gripper_position"].tolist() == [[0.5]]
    assert toy.calls[-1]["words"].tolist() == ["öffne".encode()]


def test_alohas_nested_cameras_with_channels_first_reach_the_model(serve):
    toy = Toy(zeros, {"images/cam_high": IMAGE})
    with plain_client(serve(toy)) as client:
        client.infer({"images": {"cam_high": array(PIXELS.transpose(2, 0, 1), "|u1")}})
    np.testing.assert_array_equal(toy.calls[-1]["images/cam_high"], [PIXELS])


def test_several_labels_are_joined_only_in_an_order_that_was_given(serve, caplog):
    toy, observation = Toy(two_parts, labels=TWO_LABELS), {"state": array([1, 2])}
    with plain_client(serve(toy, output_key=["joints", "gripper"])) as client:
        assert client.infer(observation)["actions"].tolist() == [[1, 2, 10]]
    assert not caplog.text
    with plain_client(serve(toy)) as client:
        reply = client.infer(observation)
    assert not reply.keys() & {"actions", "inference_output"}
    assert (reply["joints"].tolist(), reply["gripper"].tolist()) == ([[1, 2]], [[10]])
    assert "--output_key" in caplog.text


def test_a_history_must_be_sent_whole_and_a_batch_is_refused(serve):
    def toy(history):
        window = t2r.EpisodeWindow(history=history)
        return Toy(zeros, {"state": {"shape": [history, 2]}}, episode_window=window)

    with plain_client(serve(toy(1))) as client:
        assert client.infer({"state": array([1, 2])})["actions"].shape == (1, 2)
        assert "no batch axis" in client.infer({"state": array([[[1, 2]]])})
    with plain_client(serve(toy(2))) as client:
        assert client.infer({"state": array([[1, 2], [3, 4]])})["actions"].shape == (1, 2)
        assert "the last 2 observations" in client.infer({"state": array([1, 2])})


def test_a_model_with_no_task_gives_no_actions(serve, kernel):
    with plain_client(serve(t2r.load_predictor(kernel.first))) as client:
        assert "has no task yet" in client.infer({"state": array([1, 2])})


def test_a_model_that_takes_whole_tasks_answers_one(serve):
    features = {
        f"{side}/features/state": {"shape": [None, 2]} for side in ("condition", "inference")
    }
    toy = Toy(lambda batch: {"sum": sum(batch.values())}, features, sample_feature_spec=STATE)
    toy.can_adapt, toy.adaptable_manifest = True, toy.manifest
    with plain_client(serve(toy)) as client:
        assert client.infer(dict.fromkeys(features, array([[1, 2]])))["sum"].tolist() == [[2, 4]]
        assert "has no task yet" in client.infer({"state": array([1, 2])})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_key": "inference_outptu"}, "Did you mean 'inference_output'"),
        ({"rename": {"joints": "stat"}}, "expected the model's features"),
        ({"key": ""}, "not empty"),
        ({"max_message_mb": float("nan")}, "max_message_mb"),
        ({"port": 70000}, "port from 0 to 65535"),
    ],
)
def test_bad_settings_are_refused_before_listening(serve, options, message):
    with pytest.raises(ConfigError, match=message):
        serve(Toy(), **options)


def test_a_chunk_is_bounded_held_while_unsure_and_long_enough_for_aloha(serve):
    description = Description(
        parts={"action": [Part(2, control="target", observation="state")]},
        ranges={"action": {"low": [0, 0], "high": [10, 10], "middle": [5, 5], "step": [1, 1]}},
    )
    toy = Toy(
        lambda batch: {"action": np.full((1, 2, 2), 99.0), "novelty": batch["state"][:, 0] / 5},
        labels={"action": {"shape": [2, 2]}},
        episode_window=EpisodeWindow(chunk=2),
        description=description,
    )
    with plain_client(serve(toy)) as client:
        np.testing.assert_allclose(
            client.infer({"state": array([1, 10])})["actions"], [[2.1, 11], [3.2, 11]]
        )
        assert client.infer({"state": array([8, 3])})["actions"].tolist() == [[8, 3]] * 2
        reply = client.infer({"state": array([1, 10]), "images": {"cam_high": array([0])}})
        np.testing.assert_allclose(reply["actions"][1:], [[3.2, 11]] * 24)
        assert len(reply["action"]) == 25


@pytest.mark.parametrize("resize", ["pad", "stretch"])
def test_pictures_that_were_resized_otherwise_than_in_training_are_refused(serve, resize):
    frame, cameras = np.full((2, 24, 32, 3), 200, np.uint8), {"eye": Camera((24, 32), 0, resize)}
    toy = Toy(
        lambda batch: {"action": np.zeros((1, 2))},
        {"eye": {"shape": [2, 16, 16, 3], "dtype": "uint8"}},
        episode_window=EpisodeWindow(history=2),
        description=Description(cameras=cameras),
    )
    for sent in ("pad", "stretch"):
        channels_first = np.moveaxis(Camera((24, 32), 0, sent).prepare(frame, (16, 16)), -1, -3)
        with plain_client(serve(toy)) as client:
            reply = client.infer({"eye": array(channels_first, "|u1")})
        assert "actions" in reply if sent == resize else "--pad" in reply
