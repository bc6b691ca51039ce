"""OpenAI's Responses protocol. Nothing is stored on the server, so reasoning travels encrypted."""

from collections.abc import Hashable, Sequence
from typing import Any

import msgspec

from nbfallback.messages import Image, Json, Message, Reasoning, Request, Text, ToolCall, ToolResult, Usage
from nbfallback.providers import schemas
from nbfallback.providers.wire import openai_models
from nbfallback.providers.wire.reader import Count, Frame, Reader, Shape
from nbfallback.providers.wire.writer import Writer, data_url, present


class RequestWriter(Writer):
    history_field = "input"
    path = "/responses"

    def options(self, request: Request) -> Json:
        settings = self.settings
        effort = openai_models.effort(self.model, settings)
        output = request.output if request.output and schemas.is_object(request.output) else None
        # Unless told otherwise, the server makes a tool strict, and so its optional arguments required.
        tools = [{"type": "function", **msgspec.structs.asdict(tool), "strict": False} for tool in request.tools]
        return {
            "model": self.model,
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"] if openai_models.can_reason(self.model) else None,
            "instructions": (request.system if output else schemas.system_with_schema(request)) or None,
            "tools": tools or None,
            "text": output and {"format": {"type": "json_schema", **schemas.openai_format(output)}},
            "max_output_tokens": settings.max_tokens and max(settings.max_tokens, 16),  # the least it takes
            "reasoning": effort and present({"effort": effort, "summary": "auto" if settings.reasons else None}),
            **openai_models.sampling(self.model, settings),
        }

    def user(self, parts: Sequence[Text | Image]) -> Json:
        content = [
            {"type": "input_text", "text": part.text}
            if isinstance(part, Text)
            else {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
            for part in parts
        ]
        return {"role": "user", "content": content}

    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        # The server wants a reasoning item and the item after it together, both with their ids, or neither.
        items: list[Json] = []
        waiting: list[Json] = []
        reasoned = False
        for part in turn.parts:
            opaque = getattr(part, "opaque", None) or {}
            if isinstance(part, Reasoning):
                waiting += [opaque["item"]] if "item" in opaque else []
                continue
            reasoned = reasoned or bool(waiting)
            item_id = opaque.get("item_id") if reasoned else None
            if isinstance(part, ToolCall):
                item = {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.arguments}
            elif isinstance(part, Text) and part.text:
                item = _past_message(part.text, opaque.get("phase"), identified=bool(item_id))
            else:
                continue
            items += [*waiting, present({**item, "id": item_id})]
            waiting = []
        return items + [{"type": "function_call_output", "call_id": r.call_id, "output": r.content} for r in results]


def _past_message(text: str, phase: str | None, *, identified: bool) -> Json:
    message: Json = {"type": "message", "role": "assistant", "content": text, "phase": phase}
    if identified:
        message |= {"status": "completed", "content": [{"type": "output_text", "text": text, "annotations": []}]}
    return message


class _Content(Shape, omit_defaults=True):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None


class _Item(Shape):
    type: str | None = None
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    content: list[_Content] | None = None
    summary: list[_Content] | None = None
    encrypted_content: str | None = None


class _Details(Shape):
    cached_tokens: Count = None
    cache_write_tokens: Count = None
    reasoning_tokens: Count = None
    reason: str | None = None


class _Usage(Shape):
    input_tokens: Count = None
    output_tokens: Count = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Response(Shape):
    model: str | None = None
    status: str | None = None
    usage: _Usage | None = None
    incomplete_details: _Details | None = None
    output: list[_Item] | None = None


class _Event(Frame):
    type: str = ""
    delta: str | None = None
    output_index: int | None = None
    summary_index: int | None = None
    item_id: str | None = None
    item: _Item | None = None
    response: _Response | None = None

    @property
    def failed(self) -> bool:
        status = self.response and self.response.status
        return bool(self.error) or self.type in ("error", "response.error", "response.failed") or status == "failed"


class ReplyReader(Reader):
    decoder = msgspec.json.Decoder(_Event)
    event_names = (
        *Reader.event_names,
        *(
            f"response.{name}"
            for name in ("completed", "incomplete", "failed", "output_item.added", "output_item.done")
        ),
        *(f"response.{name}.delta" for name in ("output_text", "refusal", "function_call_arguments")),
    )

    def __init__(self) -> None:
        super().__init__()
        self._refused = False
        self._paragraph: tuple[Hashable, int | None] = (None, None)

    def read(self, frame: _Event) -> None:
        draft, item = self.draft, frame.item
        key: Hashable = frame.output_index
        if key is None:  # as on llama.cpp
            key = (item.id or item.call_id) if item else frame.item_id
        match frame.type:
            case "response.output_text.delta":
                draft.text(key, frame.delta)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" if frame.delta:
                fresh = self._paragraph[0] == key and self._paragraph[1] != frame.summary_index
                self._paragraph = key, frame.summary_index
                draft.reasoning(key, f"\n\n{frame.delta}" if fresh else frame.delta)
            case "response.function_call_arguments.delta" if frame.delta:
                draft.call(key, None, None, frame.delta)
            case "response.refusal.delta":
                self._refused = True
                draft.text(key, frame.delta)
            case "response.output_item.added" if item and item.type == "function_call":
                draft.call(key, item.call_id, item.name, None)
            case "response.output_item.done" if item:
                self._read_item(key, item)
            case _ if frame.response or frame.type in ("response.completed", "response.incomplete"):
                self._read_response(frame.type, frame.response or _Response())

    def _read_item(self, key: Hashable, item: _Item) -> None:
        """A finished item. Some servers send no deltas before it."""
        draft = self.draft
        if item.type == "function_call":
            block = draft.block(ToolCall, key)
            streamed = bool(block.pieces)
            draft.call(key, item.call_id, item.name, None if streamed else item.arguments)
            if streamed and item.arguments and isinstance(item.arguments, str):
                draft.spend(len(item.arguments))
                block.pieces = [item.arguments]  # the finished item has the last word
            block.cut_off = item.status == "incomplete"
            block.opaque = present({"item_id": item.id})
        elif item.type == "message":
            block = draft.block(Text, key)
            self._refused = self._refused or any(part.refusal for part in item.content or ())
            if not block.pieces:
                draft.text(key, "".join(part.text or part.refusal or "" for part in item.content or ()))
            if block.pieces:
                block.opaque = present({"item_id": item.id, "phase": item.phase})
        elif item.type == "reasoning":
            block = draft.block(Reasoning, key)
            if not block.pieces:
                draft.reasoning(key, "\n\n".join(part.text or "" for part in item.summary or item.content or ()))
            if item.encrypted_content or item.content:  # a bare id means nothing to a server that stored nothing
                fields = {"content": item.content or None, "encrypted_content": item.encrypted_content}
                kept = present({"type": "reasoning", "id": item.id, "summary": item.summary or [], **fields})
                block.opaque = {"item": msgspec.to_builtins(kept)}
        draft.spend(len(item.encrypted_content or "") + len(item.id or ""))

    def _read_response(self, event: str, response: _Response) -> None:
        self.served_model = response.model or self.served_model
        if usage := response.usage:
            given, made = usage.input_tokens_details or _Details(), usage.output_tokens_details or _Details()
            self.usage = Usage(
                usage.input_tokens or 0,
                usage.output_tokens or 0,
                given.cached_tokens or 0,
                given.cache_write_tokens or 0,
                made.reasoning_tokens or 0,
            )
        if event not in ("response.completed", "response.incomplete"):
            return
        if not self.draft.blocks:
            for position, item in enumerate(response.output or ()):
                self._read_item(position, item)
        if self._refused or (response.incomplete_details or _Details()).reason == "content_filter":
            self.finish_with("filtered", closed=True)
        else:
            whole = event == "response.completed" and response.status != "incomplete"
            self.finish_with("stop" if whole else "length", closed=True)
