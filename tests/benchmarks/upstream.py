"""A Chat Completions server on 127.0.0.1 that owes nothing to any contestant. Prints its port as the first line.

The model name chooses the behaviour:

    text-N         N one-word deltas, then usage
    drip-N         the same, 1 ms apart, so that each delta costs the client a socket read
    slow-MS        waits MS milliseconds, then answers like text-5
    tools-K        asks for add(a, b) until the request holds K tool results, then says "done K"
    fail-STATUS    that HTTP status with an error body
"""

import asyncio
import json
from functools import lru_cache
from http import HTTPStatus
from typing import Any

Json = dict[str, Any]
SSE_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
ERRORS = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def whole(body: object, status: int = 200) -> bytes:
    data = json.dumps(body).encode()
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(data)}\r\n\r\n".encode() + data


def event(body: Json | str) -> bytes:
    text = body if isinstance(body, str) else json.dumps(body, separators=(",", ":"))
    data = f"data: {text}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def envelope(model: str, kind: str, **fields: Any) -> Json:
    return {"id": "chatcmpl-mock", "object": kind, "created": 1700000000, "model": model, **fields}


def delta(model: str, body: Json, finish: str | None = None) -> bytes:
    choice = {"index": 0, "delta": body, "finish_reason": finish}
    return event(envelope(model, "chat.completion.chunk", choices=[choice]))


def words(n: int) -> tuple[str, ...]:
    return tuple(f"w{i} " for i in range(n))


@lru_cache(maxsize=1024)
def answer(model: str, stream: bool, text: int | str, call: int | None = None) -> list[bytes]:
    """A whole response. Streamed: head, role, the deltas, finish, usage, [DONE], end of body."""
    parts = words(text) if isinstance(text, int) else (text,)
    usage = {"prompt_tokens": 10, "completion_tokens": len(parts), "total_tokens": 10 + len(parts)}
    message: Json = {"role": "assistant", "content": "".join(parts)}
    deltas: list[Json] = [{"content": part} for part in parts]
    finish = "stop"
    if call is not None:
        function = {"name": "add", "arguments": json.dumps({"a": call, "b": 1})}
        tool = {"id": f"call_{call}", "type": "function", "function": function}
        message |= {"content": None, "tool_calls": [tool]}
        deltas, finish = [{"tool_calls": [{"index": 0, **tool}]}], "tool_calls"
    if not stream:
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return [whole(envelope(model, "chat.completion", choices=[choice], usage=usage))]
    return [
        SSE_HEAD,
        delta(model, {"role": "assistant", "content": ""}),
        *(delta(model, body) for body in deltas),
        delta(model, {}, finish),
        event(envelope(model, "chat.completion.chunk", choices=[], usage=usage)),
        event("[DONE]"),
        END,
    ]


async def complete(request: Json, out: asyncio.StreamWriter) -> None:
    model, stream = request["model"], bool(request.get("stream"))
    match model.split("-"):
        case ["text", n]:
            out.writelines(answer(model, stream, int(n)))
        case ["drip", n]:
            for piece in answer(model, stream, int(n)):
                out.write(piece)
                await out.drain()
                await asyncio.sleep(0.001)
        case ["slow", ms]:
            await asyncio.sleep(int(ms) / 1000)
            out.writelines(answer(model, stream, 5))
        case ["tools", k]:
            done = sum(message["role"] == "tool" for message in request["messages"])
            out.writelines(answer(model, stream, f"done {done}", done if done < int(k) else None))
        case ["fail", status]:
            code = ERRORS.get(int(status), "server_error")
            out.write(whole({"error": {"message": code, "type": code, "code": code}}, int(status)))
        case _:
            out.write(whole({"error": {"message": f"unknown model {model}"}}, 404))


async def serve(reader: asyncio.StreamReader, out: asyncio.StreamWriter) -> None:
    # asyncio sets TCP_NODELAY on every TCP transport.
    try:
        while True:
            _, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
            headers = dict(line.split(":", 1) for line in lines if line)
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            await complete(json.loads(body), out)
            await out.drain()
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        out.close()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
