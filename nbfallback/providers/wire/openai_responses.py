"""OpenAI's Responses protocol. Nothing is stored on the server, so reasoning travels encrypted."""

from collections.abc import Hashable, Sequence
from typing import Any

import msgspec

from nbfallback.messages import Image, Json, Message, Reasoning, Request, Text, ToolCall, ToolResult, Usage
from nbfallback.providers.settings import openai_can_reason, openai_effort, openai_sampling
from nbfallback.providers.wire import schemas
from nbfallback.providers.wire.reader import Count, EventData, Reader, TokenDetails, WireStruct
from nbfallback.providers.wire.writer import Writer, data_url, without_nones


class RequestWriter(Writer):
    history_field = "input"
    path = "/responses"

    def options(self, request: Request) -> Json:
        settings = self.settings
        effort = openai_effort(self.model, settings)
        output = schemas.object_output(request)
        summary = "auto" if settings.wants_reasoning else None
        system = request.system if output else schemas.system_with_schema(request)
        # Unless told otherwise, the server makes a tool strict, and so its optional arguments required.
        tools = [{"type": "function", **msgspec.structs.asdict(tool), "strict": False} for tool in request.tools]
        return {
            "model": self.model,
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"] if openai_can_reason(self.model) else None,
            "instructions": system or None,
            "tools": tools or None,
            "text": {"format": {"type": "json_schema", **schemas.openai_format(output)}} if output else None,
            "max_output_tokens": max(settings.max_tokens, 16) if settings.max_tokens else None,  # it refuses fewer
            "reasoning": without_nones({"effort": effort, "summary": summary}) if effort else None,
            **openai_sampling(self.model, settings),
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
        unsent_reasoning: list[Json] = []
        has_reasoning = False
        for part in turn.parts:
            opaque = getattr(part, "opaque", None) or {}
            if isinstance(part, Reasoning):
                if "item" in opaque:
                    unsent_reasoning.append(opaque["item"])
                    has_reasoning = True
                continue
            item_id = opaque.get("item_id") if has_reasoning else None
            if isinstance(part, ToolCall):
                item = {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.arguments}
            elif isinstance(part, Text) and part.text:
                item = _past_message(part.text, opaque.get("phase"), identified=bool(item_id))
            else:
                continue
            items += [*unsent_reasoning, without_nones({**item, "id": item_id})]
            unsent_reasoning = []
        return items + [{"type": "function_call_output", "call_id": r.call_id, "output": r.content} for r in results]


def _past_message(text: str, phase: str | None, *, identified: bool) -> Json:
    message: Json = {"type": "message", "role": "assistant", "content": text, "phase": phase}
    if identified:
        message |= {"status": "completed", "content": [{"type": "output_text", "text": text, "annotations": []}]}
    return message


class _Content(WireStruct, omit_defaults=True):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None


class _Item(WireStruct):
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


class _IncompleteDetails(WireStruct):
    reason: str | None = None


class _Usage(WireStruct):
    input_tokens: Count = None
    output_tokens: Count = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Response(WireStruct):
    model: str | None = None
    status: str | None = None
    usage: _Usage | None = None
    incomplete_details: _IncompleteDetails | None = None
    output: list[_Item] | None = None


class _Event(EventData):
    type: str = ""
    delta: str | None = None
    output_index: int | None = None
    summary_index: int | None = None
    item_id: str | None = None
    item: _Item | None = None
    response: _Response | None = None

    @property
    def failed(self) -> bool:
        status = self.response.status if self.response else None
        return bool(self.error) or self.type in ("error", "response.error", "response.failed") or status == "failed"


class ReplyReader(Reader):
    decoder = msgspec.json.Decoder(_Event)
    essential_events = (
        *Reader.essential_events,
        *(f"response.{name}" for name in ("completed", "incomplete", "failed")),
        *(f"response.output_item.{name}" for name in ("added", "done")),
        *(f"response.{name}.delta" for name in ("output_text", "refusal", "function_call_arguments")),
    )

    def __init__(self) -> None:
        super().__init__()
        self._refused = False
        self._summary_key: Hashable = None
        self._summary_index: int | None = None

    def read(self, event: _Event) -> None:
        reply, item = self.reply, event.item
        key: Hashable = event.output_index
        if key is None:  # as on llama.cpp
            key = (item.id or item.call_id) if item else event.item_id
        match event.type:
            case "response.output_text.delta":
                reply.add_text(key, event.delta)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" if event.delta:
                new_paragraph = key == self._summary_key and event.summary_index != self._summary_index
                self._summary_key, self._summary_index = key, event.summary_index
                reply.add_text(key, f"\n\n{event.delta}" if new_paragraph else event.delta, Reasoning)
            case "response.function_call_arguments.delta" if event.delta:
                reply.add_call(key, arguments=event.delta)
            case "response.refusal.delta":
                self._refused = True
                reply.add_text(key, event.delta)
            case "response.output_item.added" if item and item.type == "function_call":
                reply.add_call(key, call_id=item.call_id, name=item.name)
            case "response.output_item.done" if item:
                self._read_item(key, item)
            case _ if event.response or event.type in ("response.completed", "response.incomplete"):
                self._read_response(event.type, event.response or _Response())

    def _read_item(self, key: Hashable, item: _Item) -> None:
        """A finished item. Some servers send no deltas before it."""
        reply = self.reply
        if item.type == "function_call":
            block = reply.block(ToolCall, key)
            streamed = bool(block.pieces)
            reply.add_call(key, call_id=item.call_id, name=item.name, arguments=None if streamed else item.arguments)
            if streamed and item.arguments and isinstance(item.arguments, str):
                reply.count_size(len(item.arguments))
                block.pieces = [item.arguments]  # if they differ from the deltas, these are right
            block.cut_off = item.status == "incomplete"
            block.opaque = without_nones({"item_id": item.id})
        elif item.type == "message":
            block = reply.block(Text, key)
            if any(part.refusal for part in item.content or ()):
                self._refused = True
            if not block.pieces:
                reply.add_text(key, "".join(part.text or part.refusal or "" for part in item.content or ()))
            if block.pieces:
                block.opaque = without_nones({"item_id": item.id, "phase": item.phase})
        elif item.type == "reasoning":
            block = reply.block(Reasoning, key)
            if not block.pieces:
                reply.add_text(
                    key, "\n\n".join(part.text or "" for part in item.summary or item.content or ()), Reasoning
                )
            if item.encrypted_content or item.content:  # a bare id means nothing to a server that stored nothing
                fields = {"content": item.content or None, "encrypted_content": item.encrypted_content}
                kept = without_nones({"type": "reasoning", "id": item.id, "summary": item.summary or [], **fields})
                block.opaque = {"item": msgspec.to_builtins(kept)}
        reply.count_size(len(item.encrypted_content or "") + len(item.id or ""))

    def _read_response(self, event_type: str, response: _Response) -> None:
        self.served_model = response.model or self.served_model
        if usage := response.usage:
            of_input = usage.input_tokens_details or TokenDetails()
            of_output = usage.output_tokens_details or TokenDetails()
            self.usage = Usage(
                input_tokens=usage.input_tokens or 0,
                output_tokens=usage.output_tokens or 0,
                cache_read_tokens=of_input.cached_tokens or 0,
                cache_write_tokens=of_input.cache_write_tokens or 0,
                reasoning_tokens=of_output.reasoning_tokens or 0,
            )
        if event_type not in ("response.completed", "response.incomplete"):
            return
        if not self.reply.blocks:
            for position, item in enumerate(response.output or ()):
                self._read_item(position, item)
        if self._refused or response.incomplete_details == _IncompleteDetails("content_filter"):
            self.finish_with("filtered", closed=True)
        else:
            whole = event_type == "response.completed" and response.status != "incomplete"
            self.finish_with("stop" if whole else "length", closed=True)
