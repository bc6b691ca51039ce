"""A scripted HTTP server on loopback, which sends exactly the bytes that a test asks for.

    with Upstream(refusal(503), answer("ok")) as server:
        model = server.model()
        ...
        assert len(server.requests) == 2

Each request gets the next script, and the last one repeats. A script is a list of steps, or a function from
the `Received` request to one. A step is bytes to send, seconds to wait, or one of `CLOSE`, `RESET` and `HANG`.
"""

import json
import select
import socket
import ssl
import struct
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from nbfallback import resolve_model

CLOSE, RESET, HANG = "close", "reset", "hang"
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def frame(data):
    """One server-sent event. Bytes are taken as they are."""
    return data if isinstance(data, bytes) else f"data: {json.dumps(data)}\n\n".encode()


def stream(*steps, end=END):
    """A 200 event stream. Dicts and bytes are its events, and numbers are pauses."""
    return [HEAD, *(chunk(frame(step)) if isinstance(step, dict | bytes) else step for step in steps), end]


def whole(status, body, headers=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"content-type": "application/json", "content-length": len(data), **(headers or {})}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return [f"HTTP/1.1 {status} Status\r\n{lines}\r\n".encode() + data]


def refusal(status, /, message="no", headers=None, **fields):
    return whole(status, {"error": {"message": message, **fields}}, headers)


def delta(**fields):
    """A Chat Completions chunk, as are `text`, `call`, `finish` and `usage`."""
    return {"choices": [{"index": 0, "delta": fields}]}


def text(content):
    return delta(content=content)


def call(name=None, arguments=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def finish(reason="stop"):
    return {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}


def usage(prompt_tokens, completion_tokens, **fields):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {"choices": [], "usage": counts, **fields}


def answer(*pieces):
    """A whole, healthy Chat Completions reply."""
    return stream(delta(role="assistant", content=""), *map(text, pieces), finish(), usage(7, 3), DONE)


@contextmanager
def refusing_url():
    """The URL of a port that is ours, and where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def self_signed(path):
    """A context for `Upstream(tls=...)`. Its certificate is written to that path."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    path.write_bytes(certificate + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


@dataclass
class Received:
    target: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Upstream:
    def __init__(self, *scripts, tls=None):
        self.scripts = list(scripts)
        self.requests = []
        self.connections = 0
        self.hung_up = threading.Event()
        """Set when the client closes a connection on which we `HANG`."""
        self._tls = tls
        self._lock = threading.Lock()
        self._open = set()
        self._threads = []
        self._stopping = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.getsockname()[1]}"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)

    def model(self, spec="openai-chat/m", **options):
        return resolve_model(spec, **{"base_url": f"{self.url}/v1", **options})

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *exc_info):
        self._stopping.set()
        socket.create_connection(self._listener.getsockname()).close()  # wakes the acceptor
        self._acceptor.join()
        self._listener.close()
        for connection in list(self._open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()

    def _accept(self):
        while True:
            connection, _ = self._listener.accept()
            if self._stopping.is_set():
                return connection.close()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
            self.connections += 1
            self._open.add(connection)
            self._threads.append(threading.Thread(target=self._serve, args=[connection], daemon=True))
            self._threads[-1].start()

    def _serve(self, connection):
        with suppress(OSError), connection, connection.makefile("rb") as incoming:
            while (request := _read_request(incoming)) and self._play(connection, self._script_for(request)):
                pass
        self._open.discard(connection)

    def _script_for(self, request):
        with self._lock:
            self.requests.append(request)
            script = self.scripts[min(len(self.requests), len(self.scripts)) - 1]
        return script(request) if callable(script) else script

    def _play(self, connection, steps):
        """Whether the connection stays open."""
        for step in steps:
            if isinstance(step, bytes):
                connection.sendall(step)
            elif step == HANG:
                select.select([connection], [], [])
                self.hung_up.set()
                return False
            elif step == RESET:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return False
            elif step == CLOSE or self._stopping.wait(step):
                return False
        return True


def _read_request(incoming):
    if not (first := incoming.readline()):
        return None
    headers = {}
    while line := incoming.readline().decode().strip():
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    return Received(first.split()[1].decode(), headers, incoming.read(int(headers.get("content-length", 0))))
