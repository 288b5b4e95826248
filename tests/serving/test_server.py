"""Who gets in, what is refused, and that the others go on."""

import concurrent.futures
import contextlib
import http.client
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.errors import ConfigError, RemoteError
from tensor2robot.predictors import RemotePredictor
from tests.support.docs import ROOT
from tests.support.served import Toy, array, patiently, plain_client

msgpack = pytest.importorskip("msgpack")
exceptions = pytest.importorskip("websockets.exceptions")

GOOD = {"state": array([1, 2])}
CALL = b"__t2r__"


def health(url):
    with contextlib.closing(http.client.HTTPConnection(url[5:], timeout=60)) as connection:
        connection.request("GET", "/healthz")
        response = connection.getresponse()
        return response.status, response.read()


def state(**changes):
    return msgpack.packb({"state": array([1, 2]) | {k.encode(): v for k, v in changes.items()}})


BAD = {
    "text": ("{}", "found text"),
    "nothing": (b"", "malformed"),
    "cut short": (state()[:-3], "malformed"),
    "two values": (state() * 2, "malformed"),
    "a pickle": (pickle.dumps({"state": [1, 2]}), "malformed"),
    "a list": (msgpack.packb([1, 2]), "found list"),
    "objects": (state(dtype="|O"), "the dtype '|O'"),
    "too few bytes": (state(shape=[10**12]), "malformed"),
    "a negative size": (state(shape=[-1]), "the shape"),
    "no data": (state(data=None), "malformed"),
    "an extension": (msgpack.packb({"state": msgpack.ExtType(1, b"")}), "extension"),
    "deep maps": (b"\x81\xa1a" * 1000 + b"\x01", "deep"),
    "deep lists": (b"\x81\xa5state" + b"\x91" * 500 + b"\x01", "state"),
    "many keys": (msgpack.packb({f"k{n}": 0 for n in range(2000)}), "up to 1000 values"),
    "NaN": (msgpack.packb({"state": array([1, np.nan])}), "expected finite values"),
    "infinity in a list": (msgpack.packb({"state": [1, np.inf]}), "expected finite values"),
    "uneven rows": (msgpack.packb({"state": [array([[1, 2]]), array([[1]])]}), "state"),
    "text among numbers": (msgpack.packb({"state": [1, "2" * 1000]}), "other things than numbers"),
    "another shape": (msgpack.packb({"state": array([1, 2, 3])}), "float32[2]"),
    "a missing key": (msgpack.packb({"stat": array([1, 2])}), "state: missing"),
}


@pytest.mark.parametrize(("data", "message"), BAD.values(), ids=BAD)
def test_a_bad_message_is_refused_in_words_and_others_go_on(serve, data, message):
    server = serve(Toy())
    with plain_client(server) as other, plain_client(server) as client:
        assert message in client.send(data)
        with pytest.raises(exceptions.ConnectionClosed) as closed:
            client.receive()
        assert closed.value.rcvd.code == 1011
        assert other.infer(GOOD)["actions"].tolist() == [[1, 2]]


def test_an_oversized_message_is_refused_with_the_limit(serve):
    server = serve(Toy(), max_message_mb=0.001)
    with plain_client(server) as other, plain_client(server) as client:
        with pytest.raises(exceptions.ConnectionClosed, match=r"1009.*limit of 1000 bytes"):
            client.send(bytes(2000))
        assert other.infer(GOOD)["actions"].tolist() == [[1, 2]]
    with pytest.raises(RemoteError, match="--max_message_mb"):
        RemotePredictor(server.url).predict({"state": np.ones((500, 2))})


def test_a_fault_of_the_servers_is_logged_and_not_sent(serve, caplog):
    toy = Toy()
    with plain_client(serve(toy)) as client:
        toy.function = lambda batch: {}["a private detail"]
        assert client.infer(GOOD) == "The server failed on this call. Its log has the cause."
    assert "a private detail" in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({CALL: "load", "path": "export"}, "expected one of"),
        ({CALL: "save", "format": None, "keep_demonstrations": False, "path": "x"}, "arguments"),
        ({CALL: "save", "format": "json:loads", "keep_demonstrations": False}, "expected one of"),
        ({CALL: "predict", "features": "export"}, "map of arrays"),
        ({CALL: "predict", "features": {"state": array(np.ones((5000, 2)))}}, "up to 4096"),
        ({CALL: "upload", "data": bytes(2000)}, "up to 1000 bytes"),
        ({CALL: "adapt"}, "malformed"),
    ],
)
def test_a_call_names_no_path_or_module_and_keeps_to_the_limits(serve, call, message):
    with plain_client(serve(Toy(), max_task_mb=0.001)) as client:
        assert message in client.infer(call)["message"]
        assert client.infer(GOOD)["actions"].tolist() == [[1, 2]]


def test_healthz_and_other_clients_are_answered_during_a_call(serve):
    toy, started, finish = Toy(), threading.Event(), threading.Event()
    server, quick = serve(toy, key="secret"), toy.function

    def slow(batch):
        toy.function = quick
        started.set()
        finish.wait(60)
        return quick(batch)

    toy.function = slow
    busy, other = (RemotePredictor(server.url, key="secret", deadline=60) for _ in range(2))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(busy.predict, {"state": [1, 2]})
        assert started.wait(60)
        assert health(server.url) == (200, b"OK\n")
        assert other.predict({"state": [3, 4]})["inference_output"].tolist() == [3, 4]
        assert not call.done()
        finish.set()
        assert call.result()["inference_output"].tolist() == [1, 2]


def test_a_key_is_required_if_there_is_one(serve, monkeypatch):
    monkeypatch.delenv("T2R_API_KEY", raising=False)
    server = serve(Toy(), key="secret")
    for key in (None, "secre", "Secret"):
        with pytest.raises(RemoteError, match="needs another key"):
            RemotePredictor(server.url, key=key)
    monkeypatch.setenv("T2R_API_KEY", "secret")
    assert t2r.load_predictor(server.url).model_version == 0


def test_a_web_page_cannot_use_a_server_that_has_no_key(serve):
    client = plain_client(serve(Toy()), origin="http://127.0.0.1")
    with pytest.raises(exceptions.InvalidStatus, match="403"), client:
        pass


def test_it_listens_on_loopback_and_beyond_it_only_with_a_key_or_leave(serve, monkeypatch):
    asked, listen = [], socket.create_server

    def on_loopback(address, **options):
        asked.append(address[0])
        return listen(("127.0.0.1", 0), **options)

    monkeypatch.setattr(socket, "create_server", on_loopback)
    serve(Toy())
    serve(Toy(), host="0.0.0.0", key="secret")
    with pytest.raises(ConfigError, match="needs a key"):
        serve(Toy(), host="0.0.0.0")
    serve(Toy(), host="0.0.0.0", allow_open=True)
    monkeypatch.setenv("T2R_API_KEY", "secret")
    server = serve(Toy(), host="0.0.0.0")
    assert asked == ["127.0.0.1", *["0.0.0.0"] * 3]
    RemotePredictor(server.url).close()
    monkeypatch.delenv("T2R_API_KEY")
    with pytest.raises(RemoteError, match="another key"):
        RemotePredictor(server.url)


def test_a_port_in_use_and_a_full_server_say_so(serve):
    server = serve(Toy(), max_clients=1)
    with pytest.raises(RemoteError, match="Try another --port"):
        serve(Toy(), port=int(server.url.rpartition(":")[2]))
    with RemotePredictor(server.url), pytest.raises(RemoteError, match="all the clients"):
        RemotePredictor(server.url)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGSTOP")
def test_the_command_serves_until_it_is_stopped_and_a_frozen_one_gives_no_action(kernel, tmp_path):
    path = shutil.copy(kernel.first, tmp_path / "model.tflite")
    command = [sys.executable, "-m", "tensor2robot.bin.t2r", "serve", path, "--port", "0"]
    env = {**os.environ, "T2R_API_KEY": "secret"}
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("ws://127.0.0.1:")
            with pytest.raises(RemoteError, match="needs another key"):
                RemotePredictor(url, key="other")
            task = RemotePredictor(url, key="secret", deadline=1).adapt_to_episodes(kernel.left)
            local = t2r.load_predictor(path).adapt_to_episodes(kernel.left)
            server.send_signal(signal.SIGSTOP)
            os.waitpid(server.pid, os.WUNTRACED)
            with pytest.raises(RemoteError, match="within the deadline"):
                task.predict({"state": [9, 9]})
            server.send_signal(signal.SIGCONT)
            np.testing.assert_equal(patiently(task, kernel.query), local.predict(kernel.query))
            server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()
