"""OpenAI's Responses."""

from collections.abc import Iterator
from itertools import count
from typing import Literal

import msgspec
from msgspec import Struct

from nbfallback.errors import ModelError
from nbfallback.messages import FinishReason, Json, Part, Request, Text, ToolCall, ToolResult, Usage
from nbfallback.simulator.speakers.base import CREATED, SIGNATURE, Asked, Block, Role, Speaker, frame, history
from nbfallback.simulator.speakers.openai_chat import openai_refusal
from nbfallback.simulator.speakers.shapes import Content, Format, Function, Limit, parts_of, text_of

_INCOMPLETE = {"length": "max_output_tokens", "filtered": "content_filter"}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_DELTAS = {"text": "output_text", "reasoning": "reasoning_summary_text", "call": "function_call_arguments"}
_PARTS = {"text": "content_part", "reasoning": "reasoning_summary_part"}
_PLACES: dict[str, Json] = {"text": {"content_index": 0, "logprobs": []}, "reasoning": {"summary_index": 0}}


class _Item(Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Content] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: str | list[Content] = ""


class _TextOptions(Struct):
    format: Format = msgspec.field(default_factory=Format)


class _Body(Struct):
    model: str
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[Function] | None = None
    text: _TextOptions | None = None
    stream: bool | None = None
    max_output_tokens: Limit = None


def _turns(items: list[_Item]) -> Iterator[tuple[Role, Part]]:
    for item in items:
        if item.type == "function_call":
            yield "assistant", ToolCall(item.call_id, item.name, item.arguments)
        elif item.type == "function_call_output":
            yield "tool", ToolResult(item.call_id, "", text_of(item.output))
        elif item.type == "reasoning":
            yield "assistant", Text("")
        elif item.role == "user" or item.role == "assistant":
            yield from ((item.role, part) for part in parts_of(item.content))


class ResponsesSpeaker(Speaker):
    protocol = "openai-responses"
    refusal = staticmethod(openai_refusal)

    def __init__(self, asked: Asked) -> None:
        super().__init__(asked)
        self._sequence = count()

    @staticmethod
    def read(path: str, body: bytes) -> Asked:
        sent = msgspec.json.decode(body, type=_Body)
        items = [_Item(content=sent.input)] if isinstance(sent.input, str) else sent.input
        system = [
            sent.instructions,
            *(text_of(i.content) for i in items if i.role in ("system", "developer")),
        ]
        request = Request(
            history(_turns(items)),
            "\n".join(filter(None, system)) or None,
            tuple(tool.spec for tool in sent.tools or ()),
            sent.text.format.spec if sent.text else None,
        )
        return Asked(sent.model, request, bool(sent.stream), sent.max_output_tokens)

    def whole(self, reason: FinishReason, usage: Usage) -> Json:
        return self._response(
            "incomplete" if reason in _INCOMPLETE else "completed",
            output=[_item(block, "completed") for block in self.blocks],
            incomplete_details={"reason": _INCOMPLETE[reason]} if reason in _INCOMPLETE else None,
            usage={
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.input_tokens + usage.output_tokens,
            },
        )

    def interruption(self, error: ModelError) -> bytes:
        # OpenAI documents these fields flat and sends them nested, so clients look in either place.
        fields = self.refusal(error)[1]["error"]
        failed = self._response("failed", error={"code": fields["code"], "message": error.message})
        return self._event("error", {**fields, "error": fields}) + self._event("response.failed", {"response": failed})

    def opening(self) -> bytes:
        begun = {"response": self._response("in_progress")}
        return self._event("response.created", begun) + self._event("response.in_progress", begun)

    def _begin(self, block: Block) -> bytes:
        added = self._about(block, "output_item.added", item=_item(block, "in_progress"))
        return added + self._part(block, "added")

    def _piece(self, block: Block, text: str) -> bytes:
        return self._about(block, f"{_DELTAS[block.kind]}.delta", delta=text)

    def _end(self, block: Block) -> bytes:
        said = {"arguments" if block.kind == "call" else "text": block.text}
        return (
            self._about(block, f"{_DELTAS[block.kind]}.done", **said)
            + self._part(block, "done")
            + self._about(block, "output_item.done", item=_item(block, "completed"))
        )

    def _closing(self, reason: FinishReason, usage: Usage) -> bytes:
        response = self.whole(reason, usage)
        return self._event(f"response.{response['status']}", {"response": response})

    def _part(self, block: Block, stage: str) -> bytes:
        if block.kind == "call":
            return b""
        return self._about(block, f"{_PARTS[block.kind]}.{stage}", part=_content(block))

    def _about(self, block: Block, kind: str, **fields: object) -> bytes:
        place = {} if "item" in fields else {"item_id": _item_id(block), **_PLACES.get(block.kind, {})}
        return self._event(f"response.{kind}", {"output_index": block.index, **place, **fields})

    def _event(self, kind: str, fields: Json) -> bytes:
        return frame({**fields, "type": kind, "sequence_number": next(self._sequence)}, kind)

    def _response(self, status: str, **fields: object) -> Json:
        return {
            "id": "resp_sim",
            "object": "response",
            "created_at": CREATED,
            "model": self.asked.model,
            "status": status,
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            **fields,
        }


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_sim{block.index}"


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "summary_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _item(block: Block, status: str) -> Json:
    item = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        return {
            **item,
            "type": "function_call",
            "call_id": block.id,
            "name": block.name,
            "arguments": block.text,
        }
    content = [_content(block)] if block.pieces else []
    if block.kind == "reasoning":
        return {**item, "type": "reasoning", "summary": content, "encrypted_content": SIGNATURE}
    return {**item, "type": "message", "role": "assistant", "content": content}
