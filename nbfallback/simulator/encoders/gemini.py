"""Gemini's generateContent. The model's name is in the path, and a tool call arrives whole."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from nbfallback.errors import ModelError
from nbfallback.messages import (
    FinishReason,
    Json,
    OutputSpec,
    Part,
    Request,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
)
from nbfallback.simulator.encoders.base import (
    IMAGE,
    SIGNATURE,
    Block,
    ParsedRequest,
    ResponseEncoder,
    Role,
    TokenLimit,
    sse_event,
    to_messages,
)

_REASONS = {"stop": "STOP", "tool_calls": "STOP", "length": "MAX_TOKENS", "filtered": "SAFETY"}
_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_RPC = "type.googleapis.com/google.rpc"


class _Camel(Struct, rename="camel"):
    pass


class _Function(_Camel):
    name: str
    id: str | None = None
    args: Json | None = None
    response: Json | None = None


class _Part(_Camel):
    text: str | None = None
    thought: bool = False
    function_call: _Function | None = None
    function_response: _Function | None = None


class _Content(_Camel):
    parts: list[_Part]
    role: Literal["user", "model"] = "user"


class _Declaration(_Camel):
    name: str
    description: str = ""
    parameters: Json | None = None
    parameters_json_schema: Json | None = None
    # Google's own SDK sends this one field in its other accepted spelling.
    snake_case_schema: Json | None = msgspec.field(default=None, name="parameters_json_schema")

    @property
    def spec(self) -> ToolSpec:
        schema = self.parameters_json_schema or self.snake_case_schema or self.parameters
        return ToolSpec(self.name, self.description, schema or {})


class _Tool(_Camel):
    function_declarations: tuple[_Declaration, ...] = ()


class _Config(_Camel):
    max_output_tokens: TokenLimit = None
    response_schema: Json | None = None
    response_json_schema: Json | None = None


class _Instruction(_Camel):
    parts: tuple[_Part, ...] = ()


class _Body(_Camel):
    contents: list[_Content]
    system_instruction: _Instruction = msgspec.field(default_factory=_Instruction)
    tools: tuple[_Tool, ...] = ()
    generation_config: _Config = msgspec.field(default_factory=_Config)


def _parts_with_roles(contents: list[_Content]) -> Iterator[tuple[Role, Part]]:
    # Ids are optional here, so the nth result of a function answers its nth call.
    calls, results = Counter[str](), Counter[str]()
    for content in contents:
        role: Role = "assistant" if content.role == "model" else "user"
        for part in content.parts:
            if call := part.function_call:
                calls[call.name] += 1
                yield role, ToolCall(f"{call.name} {calls[call.name]}", call.name, _as_text(call.args or {}))
            elif result := part.function_response:
                results[result.name] += 1
                response = result.response or {}
                value = next(iter(response.values())) if len(response) == 1 else response
                call_id = f"{result.name} {results[result.name]}"
                yield "tool", ToolResult(call_id, "", _as_text(value), is_error="error" in response)
            elif part.text is None:
                yield role, IMAGE
            else:
                yield role, Text("" if part.thought else part.text)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


class GeminiEncoder(ResponseEncoder):
    protocol = "gemini"

    @staticmethod
    def parse_request(path: str, body: bytes) -> ParsedRequest:
        model, _, method = path.partition("/models/")[2].rpartition(":")
        sent = msgspec.json.decode(body, type=_Body)
        config = sent.generation_config
        schema = config.response_json_schema or config.response_schema
        request = Request(
            to_messages(_parts_with_roles(sent.contents)),
            "".join(part.text or "" for part in sent.system_instruction.parts) or None,
            tuple(function.spec for tool in sent.tools for function in tool.function_declarations),
            OutputSpec("output", schema) if schema else None,
        )
        return ParsedRequest(model, request, method == "streamGenerateContent", config.max_output_tokens)

    @staticmethod
    def error_response(error: ModelError) -> tuple[int, Json]:
        status, message = error.http_status or 503, error.message
        details: list[Json] = []
        if status == 429:
            quota = f"GenerateRequestsPer{'Day' if error.kind == 'quota' else 'Minute'}PerProjectPerModel"
            details.append({"@type": f"{_RPC}.QuotaFailure", "violations": [{"quotaId": quota}]})
        if error.retry_after is not None:
            details.append({"@type": f"{_RPC}.RetryInfo", "retryDelay": f"{error.retry_after:g}s"})
        if error.kind == "context_overflow":
            message += " The input token count exceeds the maximum."
        name = _STATUSES.get(status, "INTERNAL" if status >= 500 else "INVALID_ARGUMENT")
        return status, {"error": {"code": status, "message": message, "status": name, "details": details}}

    def whole_reply(self, reason: FinishReason, usage: Usage) -> Json:
        return self._last_chunk([part for block in self.blocks for part in _parts(block, block.text)], reason, usage)

    def _block_delta(self, block: Block, text: str) -> bytes:
        return b"" if block.kind == "call" else sse_event(self._chunk(_parts(block, text)))

    def _block_end(self, block: Block) -> bytes:
        parts = _parts(block, "") if block.kind == "call" else []
        return sse_event(self._chunk(parts)) if parts else b""

    def _final_events(self, reason: FinishReason, usage: Usage) -> bytes:
        return sse_event(self._last_chunk([{"text": ""}], reason, usage))

    def _last_chunk(self, parts: list[Json], reason: FinishReason, usage: Usage) -> Json:
        malformed = reason != "length" and any(b.kind == "call" and b.arguments is None for b in self.blocks)
        reply = self._chunk(parts, finishReason="MALFORMED_FUNCTION_CALL" if malformed else _REASONS[reason])
        reply["usageMetadata"] = {
            "promptTokenCount": usage.input_tokens,
            "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
            "thoughtsTokenCount": usage.reasoning_tokens,
            "totalTokenCount": usage.input_tokens + usage.output_tokens,
        }
        return reply

    def _chunk(self, parts: list[Json], **fields: str) -> Json:
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **fields}
        return {"candidates": [candidate], "modelVersion": self.parsed.model, "responseId": "sim"}


def _parts(block: Block, text: str) -> list[Json]:
    if block.kind != "call":
        return [{"text": text, "thought": True} if block.kind == "reasoning" else {"text": text}]
    if not block.pieces or block.arguments is None:
        return []
    signature = {} if block.position else {"thoughtSignature": SIGNATURE}
    return [{"functionCall": {"id": block.id, "name": block.name, "args": block.arguments}, **signature}]
