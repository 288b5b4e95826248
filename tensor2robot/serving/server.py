"""Listening, admitting clients, and giving each a thread."""

import contextlib
import hmac
import ipaddress
import logging
import socket
import threading
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from tensor2robot.errors import ConfigError, RemoteError, import_extra
from tensor2robot.policies.mapping import OutputKey
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.serving import protocol
from tensor2robot.serving.openpi import OpenpiPolicy
from tensor2robot.serving.session import Limits, Session

_INTERNAL_ERROR = 1011  # The close code that openpi's server gives with any refusal.

_log = logging.getLogger(__name__)
# The library logs a traceback for every stray connection, such as a check that the port is open.
_quiet = logging.Logger("tensor2robot.serving", logging.CRITICAL)


class PolicyServer:
    """Answers openpi's clients and `RemotePredictor`s, from when it is made until it is closed.

    Each client has a thread, and a task that no other client can reach. Nothing is encrypted.

    Args:
      predictor: What to serve. Load it with `follow=True` to serve new exports as they come. A
        client's `restore` restores it too. The server does not close it.
      host: The address to listen on. Any but loopback needs a key, or `allow_open`.
      port: 0 picks a free one, which `url` then tells.
      key: What clients must send. None: the environment's `T2R_API_KEY`, if there is one.
      allow_open: Whether to listen beyond loopback with no key, so that anyone who can connect may
        use the model, and read its weights and demonstrations.
      max_novelty: Above this, an openpi client is held still or refused, as in `RegressionPolicy`.
      output_key: The predictions that make up openpi's `actions`, as in `RegressionPolicy`.
      rename: For keys of an openpi client's observation, the model's names for them.
      max_message_mb: A larger message is refused before it is read.
      max_task_mb: The most demonstrations that one client may send.
      max_clients: The most connections. Each remote predictor, adapted or not, has one.

    Attributes:
      url: What clients connect to, such as "ws://127.0.0.1:8000".

    Raises:
      ConfigError: If a setting does not suit the model, or is out of range.
      RemoteError: If it cannot listen there.
    """

    def __init__(
        self,
        predictor: AbstractPredictor,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        key: str | None = None,
        allow_open: bool = False,
        max_novelty: float | None = None,
        output_key: OutputKey = None,
        rename: Mapping[str, str] | None = None,
        max_message_mb: float = 64,
        max_task_mb: float = 1024,
        max_clients: int = 256,
    ) -> None:
        library = import_extra("websockets.sync.server", "serve", "Serving")
        import_extra("msgpack", "serve", "Serving")
        if not (0 <= port < 2**16 and max_clients >= 1):
            raise ConfigError(
                f"Expected a port from 0 to 65535 and max_clients of 1 or more, found {port} and "
                f"{max_clients}"
            )
        self._predictor, self._limits = predictor, Limits.of(max_message_mb, max_task_mb)
        self._openpi = OpenpiPolicy(predictor, output_key, rename or {}, max_novelty)
        key = protocol.find_key(key)
        self._authorization = None if key is None else protocol.authorization(key).encode()
        self._max_clients = max_clients
        self._connections: set[Any] = set()
        family, address = _address(host, port)
        if key is None and not allow_open and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"Serving on {address[0]} needs a key, or anyone on the network could use this "
                f"model and read its weights and demonstrations. Set {protocol.KEY_VARIABLE}, or "
                "allow that with --allow_open."
            )
        try:
            listener = socket.create_server(address, family=family)
        except OSError as error:
            raise RemoteError(
                f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port."
            ) from error
        bound, port = listener.getsockname()[:2]
        self.url = f"ws://[{bound}]:{port}" if ":" in bound else f"ws://{bound}:{port}"
        self._server = library.serve(
            self._serve,
            sock=listener,
            process_request=self._admit,
            compression=None,
            max_size=self._limits.max_message_bytes,
            max_queue=1,
            close_timeout=2,
            server_header=None,
            logger=_quiet,
        )
        self._thread = threading.Thread(
            target=self._server.serve_forever, name="t2r-serve", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Stops listening, and disconnects every client."""
        self._server.shutdown()
        for connection in list(self._connections):  # Before websockets 17, they stay open.
            connection.close()
        self._thread.join()

    def __enter__(self) -> "PolicyServer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _admit(self, connection: Any, request: Any) -> Any:
        """Returns the HTTP response for a request that gets no WebSocket."""
        if request.path.partition("?")[0] == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if self._authorization is not None:
            given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
            if not hmac.compare_digest(given, self._authorization):
                text = "Expected the header `Authorization: Api-Key KEY`, with the server's key.\n"
                return connection.respond(HTTPStatus.UNAUTHORIZED, text)
        elif "Origin" in request.headers:  # Any web page can make a browser connect to loopback.
            text = "A client that sends Origin, as browsers do, needs a server with a key.\n"
            return connection.respond(HTTPStatus.FORBIDDEN, text)
        if len(self._connections) >= self._max_clients:
            text = f"The server has its {self._max_clients} clients.\n"
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, text)
        return None

    def _serve(self, connection: Any) -> None:
        from websockets.exceptions import ConnectionClosed

        self._connections.add(connection)
        session = Session(self._predictor, self._openpi, self._limits)
        try:
            with contextlib.suppress(ConnectionClosed):
                connection.send(session.greeting())
                while isinstance(reply := session.answer(connection.recv()), bytes):
                    connection.send(reply)
                _log.info("Refused a message from %s: %s", connection.remote_address[0], reply)
                connection.send(reply)
                connection.close(_INTERNAL_ERROR, "The message was refused")
        finally:
            self._connections.discard(connection)
            session.close()


def _address(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"host: expected an address of this machine, such as 127.0.0.1, found {host!r}"
        ) from error
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address
