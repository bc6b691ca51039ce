"""OpenAI's Responses protocol. Nothing is stored on the server, so reasoning travels encrypted."""

from collections.abc import Hashable, Sequence
from typing import Any

import msgspec

from nbfallback.messages import (
    Document,
    Json,
    Media,
    Message,
    OutputSpec,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from nbfallback.providers.wire import schemas
from nbfallback.providers.wire.reader import (
    BilledUsage,
    Count,
    EventData,
    Reader,
    TokenDetails,
    WireStruct,
    describe_server_tool,
    read_as,
)
from nbfallback.providers.wire.writer import Writer, data_url, file_name, without_nones


class RequestWriter(Writer):
    history_field = "input"
    path = "/responses"

    @property
    def marks_cache(self) -> bool:
        return self.family.maker == "openai" and self.family.cache_breakpoints

    @property
    def result_media_types(self) -> tuple[str, ...]:
        return self.family.result_media_types

    def options(self, request: Request) -> Json:
        settings, output, plan = self.settings, self._object_output(request), self.cache_plan(request)
        can_reason = self.family.efforts and "reasoning" not in self.refused
        summary = "auto" if self.reasons and "summaries" not in self.refused else None
        # Unless told otherwise, the server makes a tool strict, and so its optional arguments required.
        tools = [{"type": "function", **msgspec.structs.asdict(tool), "strict": False} for tool in request.tools]
        return {
            "model": self.model,
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"] if can_reason else None,
            "instructions": None if plan.system else self._system(request),
            "tools": tools or None,
            "text": {"format": {"type": "json_schema", **schemas.openai_format(output)}} if output else None,
            "max_output_tokens": max(settings.max_tokens, 16) if settings.max_tokens else None,  # it refuses fewer
            "reasoning": without_nones({"effort": self.effort, "summary": summary}) or None,
            # Unless told otherwise, the server writes the whole request to its cache, and charges for that.
            "prompt_cache_options": {"mode": "explicit"} if plan.unused_tail else None,
            **self.sampling(reasons=self.reasons),
        }

    def _object_output(self, request: Request) -> OutputSpec | None:
        output = self.enforced_output(request)
        return output if output and schemas.is_object(output) else None

    def _system(self, request: Request) -> str | None:
        # A server that enforces a schema as a grammar never shows it to the model.
        sees_schema = self.family.maker == "openai" and self._object_output(request)
        return (request.system if sees_schema else schemas.system_with_schema(request)) or None

    def preamble(self, request: Request) -> list[Json]:
        """`instructions` can't be marked, and the newest models read them after the input, so never from the cache."""
        system = self._system(request) if self.cache_plan(request).system else None
        if not system:
            return []
        message = {"role": "system", "content": [_content(Text(system))]}
        self.mark_cache(message)
        return [message]

    def mark_cache(self, item: Json) -> None:
        """A tool's result needs no mark: in a tool loop the server places one at the end by itself."""
        if item.get("role") in ("system", "user"):
            item["content"][-1]["prompt_cache_breakpoint"] = {"mode": "explicit"}

    def user(self, parts: Sequence[Text | Media]) -> Json:
        return {"role": "user", "content": [*map(_content, parts)]}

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
                elif "server_item" in opaque and has_reasoning:
                    items += [*unsent_reasoning, opaque["server_item"]]
                    unsent_reasoning = []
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
        return [*items, *map(_call_output, results)]


def _content(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Document):
        return {"type": "input_file", "filename": file_name(part), "file_data": data_url(part)}
    return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}


def _call_output(result: ToolResult) -> Json:
    output = [_content(Text(result.content)), *map(_content, result.media)] if result.media else result.content
    return {"type": "function_call_output", "call_id": result.call_id, "output": output}


def _past_message(text: str, phase: str | None, *, identified: bool) -> Json:
    message: Json = {"type": "message", "role": "assistant", "content": text, "phase": phase}
    if identified:
        message |= {"status": "completed", "content": [{"type": "output_text", "text": text, "annotations": []}]}
    return message


class _Content(WireStruct, omit_defaults=True):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    annotations: list[Json] | None = None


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


class _Usage(BilledUsage):
    input_tokens: Count = None
    output_tokens: Count = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Response(WireStruct):
    model: str | None = None
    status: str | None = None
    usage: _Usage | None = None
    incomplete_details: _IncompleteDetails | None = None
    output: list[Json] | None = None


class _Event(EventData):
    type: str = ""
    delta: str | None = None
    output_index: int | None = None
    summary_index: int | None = None
    item_id: str | None = None
    item: Json | None = None
    annotation: Json | None = None
    response: _Response | None = None

    @property
    def failed(self) -> bool:
        status = self.response.status if self.response else None
        return bool(self.error) or self.type in ("error", "response.error", "response.failed") or status == "failed"


_SERVER_ITEMS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools")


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
        self._searches = 0

    def read(self, event: _Event) -> None:
        reply, item = self.reply, event.item
        key: Hashable = event.output_index
        if key is None:  # as on llama.cpp
            key = str(item.get("id") or item.get("call_id")) if item else event.item_id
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
            case "response.output_text.annotation.added" if event.annotation:
                reply.add_citation(key, event.annotation.get("url"), event.annotation.get("title"))
            case "response.output_item.added" if item:
                self._open_item(key, item)
            case "response.output_item.done" if item:
                self.end_work(key)
                self._read_item(key, item)
            case _ if event.response or event.type in ("response.completed", "response.incomplete"):
                self._read_response(event.type, event.response or _Response())

    def _open_item(self, key: Hashable, fields: Json) -> None:
        if fields.get("type") == "function_call":
            call = read_as(_Item, fields, "An output item")
            self.reply.add_call(key, call_id=call.call_id, name=call.name)
        elif fields.get("type") in ("reasoning", *_SERVER_ITEMS):
            self.begin_work(key)

    def _read_item(self, key: Hashable, fields: Json) -> None:
        """A finished item. Some servers send no deltas before it."""
        readers = {"function_call": self._read_call, "message": self._read_message, "reasoning": self._read_reasoning}
        kind = str(fields.get("type"))
        if kind in readers:
            item = read_as(_Item, fields, "An output item")
            readers[kind](key, item)
            self.reply.count_size(len(item.encrypted_content or "") + len(item.id or ""))
        elif kind in _SERVER_ITEMS:
            action = fields.get("action")
            only_browsed = isinstance(action, dict) and action.get("type") != "search"
            if kind == "web_search_call" and not only_browsed:
                self._searches += 1
            words = describe_server_tool(kind.removesuffix("_call"), action)
            self.reply.add_server_step(key, words, {"server_item": fields})

    def _read_call(self, key: Hashable, item: _Item) -> None:
        block = self.reply.block(ToolCall, key)
        streamed = bool(block.pieces)
        self.reply.add_call(key, call_id=item.call_id, name=item.name, arguments=None if streamed else item.arguments)
        if streamed and item.arguments and isinstance(item.arguments, str):
            self.reply.count_size(len(item.arguments))
            block.pieces = [item.arguments]  # if they differ from the deltas, these are right
        block.cut_off = item.status == "incomplete"
        block.opaque = without_nones({"item_id": item.id})

    def _read_message(self, key: Hashable, item: _Item) -> None:
        block, content = self.reply.block(Text, key), item.content or ()
        if any(part.refusal for part in content):
            self._refused = True
        if not block.pieces:
            self.reply.add_text(key, "".join(part.text or part.refusal or "" for part in content))
        if block.pieces:
            block.opaque = without_nones({"item_id": item.id, "phase": item.phase})
        for annotation in (each for part in content for each in part.annotations or ()):
            self.reply.add_citation(key, annotation.get("url"), annotation.get("title"))

    def _read_reasoning(self, key: Hashable, item: _Item) -> None:
        block = self.reply.block(Reasoning, key)
        if not block.pieces:
            thoughts = item.summary or item.content or ()
            self.reply.add_text(key, "\n\n".join(part.text or "" for part in thoughts), Reasoning)
        if item.encrypted_content or item.content:  # a bare id means nothing to a server that stored nothing
            fields = {"content": item.content or None, "encrypted_content": item.encrypted_content}
            kept = without_nones({"type": "reasoning", "id": item.id, "summary": item.summary or [], **fields})
            block.opaque = {"item": msgspec.to_builtins(kept)}

    def _read_response(self, event_type: str, response: _Response) -> None:
        self.served_model = response.model or self.served_model
        is_last = event_type in ("response.completed", "response.incomplete")
        if is_last and not self.reply.blocks:
            for position, item in enumerate(response.output or ()):
                self._read_item(position, item)
        if usage := response.usage:
            of_input = usage.input_tokens_details or TokenDetails()
            of_output = usage.output_tokens_details or TokenDetails()
            self.billed = usage.billed
            self.usage = Usage(
                input_tokens=usage.input_tokens or 0,
                output_tokens=usage.output_tokens or 0,
                cache_read_tokens=of_input.cached_tokens or 0,
                cache_write_tokens=of_input.cache_write_tokens or 0,
                reasoning_tokens=of_output.reasoning_tokens or 0,
                web_searches=self._searches,
            )
        if not is_last:
            return
        if self._refused or response.incomplete_details == _IncompleteDetails("content_filter"):
            self.finish_with("filtered", closed=True)
        else:
            whole = event_type == "response.completed" and response.status != "incomplete"
            self.finish_with("stop" if whole else "length", closed=True)
