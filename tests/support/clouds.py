"""Bedrock's replies, and loopback stand-ins for the servers that issue Google's and Azure's tokens."""

import json
import struct
import time
from base64 import b64encode
from pathlib import Path
from zlib import crc32

from tests.support.upstream import END, HEAD, chunk, whole


def message(headers, payload):
    """One message of an AWS event stream."""
    fields = b"".join(
        bytes([len(name)]) + name.encode() + b"\x07" + len(value).to_bytes(2) + value.encode()
        for name, value in headers.items()
    )
    lengths = struct.pack(">II", 16 + len(fields) + len(payload), len(fields))
    start = lengths + crc32(lengths).to_bytes(4) + fields + payload
    return start + crc32(start).to_bytes(4)


def event(event_type, **fields):
    headers = {":event-type": event_type, ":content-type": "application/json", ":message-type": "event"}
    return message(headers, json.dumps(fields).encode())


def exception(name, words="no"):
    return message({":exception-type": name, ":message-type": "exception"}, json.dumps({"message": words}).encode())


def claude_events(frames):
    return [event("chunk", bytes=b64encode(json.dumps(frame).encode()).decode()) for frame in frames]


def converse_events(*blocks, stop="end_turn"):
    """A block is its text, a delta, or a pair of a start and a delta."""
    events = [event("messageStart", role="assistant")]
    for index, block in enumerate(blocks):
        if isinstance(block, tuple):
            events.append(event("contentBlockStart", contentBlockIndex=index, start=block[0]))
            block = block[1]
        delta = {"text": block} if isinstance(block, str) else block
        events.append(event("contentBlockDelta", contentBlockIndex=index, delta=delta))
        events.append(event("contentBlockStop", contentBlockIndex=index))
    usage = {"inputTokens": 7, "outputTokens": 3, "cacheReadInputTokens": 2, "totalTokens": 12}
    return [*events, event("messageStop", stopReason=stop), event("metadata", usage=usage, metrics={"latencyMs": 1})]


def event_stream(messages):
    head = HEAD.replace(b"text/event-stream", b"application/vnd.amazon.eventstream")
    return [head, *map(chunk, messages), END]


def token(value, seconds=3600):
    expiry = {"expires_in": seconds, "expires_on": int(time.time()) + seconds}
    return whole(200, {"access_token": value, "token_type": "Bearer", **expiry})


def use_google_account(monkeypatch, token_server, **fields):
    """Make a service account the default credentials. Its tokens come from that server."""
    from cryptography.hazmat.primitives.asymmetric import rsa
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = rsa.generate_private_key(65537, 2048).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    account = {
        "type": "service_account",
        "project_id": "own-project",
        "client_email": "test@own-project.test",
        "private_key": key.decode(),
        "token_uri": f"{token_server.url}/token",
    }
    Path("account.json").write_text(json.dumps(account | fields))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(Path("account.json").resolve()))


def use_azure_identity(monkeypatch, token_server):
    """Make a managed identity the only credentials, as on App Service. Its tokens come from that server."""
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "ManagedIdentityCredential")
    monkeypatch.setenv("IDENTITY_ENDPOINT", f"{token_server.url}/token")
    monkeypatch.setenv("IDENTITY_HEADER", "test")
