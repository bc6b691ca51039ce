"""Google's Gemini protocol."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import msgspec

from nbfallback.messages import Image, Json, Message, Reasoning, Request, Text, ToolCall, ToolResult, Usage
from nbfallback.providers.presets import Dialect
from nbfallback.providers.settings import THINKING_BUDGETS, Settings
from nbfallback.providers.wire import schemas
from nbfallback.providers.wire.reader import Count, EventData, Reader, WireStruct, parse_arguments
from nbfallback.providers.wire.writer import Writer, base64, without_nones

UNSIGNED = "skip_thought_signature_validator"
"""What Gemini takes in place of a signature on a call that another model made."""


class RequestWriter(Writer):
    history_field = "contents"
    roles_must_alternate = True

    def __init__(self, spec: str, model: str, settings: Settings, dialect: Dialect) -> None:
        super().__init__(spec, model.removeprefix("models/"), settings, dialect)
        self.path = f"/models/{quote(self.model, safe='')}:streamGenerateContent?alt=sse"
        self._before_3 = bool(re.match(r"gemini-[12]\b", self.model))

    def options(self, request: Request) -> Json:
        settings = self.settings
        output = None if request.tools and self._before_3 else request.output  # older models can't do both
        system = request.system if output else schemas.system_with_schema(request)
        config = {
            "maxOutputTokens": settings.max_tokens,
            "temperature": settings.temperature,
            "topP": settings.top_p,
            "stopSequences": settings.stop or None,
            "seed": settings.seed,
            "thinkingConfig": self._thinking(),
            "responseMimeType": "application/json" if output else None,
            "responseJsonSchema": output.schema if output else None,
        }
        tools = [
            {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.parameters}
            for tool in request.tools
        ]
        return {
            "systemInstruction": {"parts": [{"text": system}]} if system else None,
            "tools": [{"functionDeclarations": tools}] if tools else None,
            "generationConfig": without_nones(config) or None,
        }

    def _thinking(self) -> Json | None:
        effort = self.settings.reasoning_effort
        if effort is None or re.match(r"gemini-(1|2\.0)|gemma", self.model):
            return None
        pro = "pro" in self.model  # it can't stop thinking, and has no minimal level
        if self._before_3:
            amount: Json = {"thinkingBudget": THINKING_BUDGETS.get(effort, 128 if pro else 0)}
        else:
            least = "low" if pro else "minimal"
            level = {"none": least, "minimal": least, "xhigh": "high", "max": "high"}.get(effort, effort)
            amount = {"thinkingLevel": level.upper()}
        return {**amount, "includeThoughts": True} if self.settings.wants_reasoning else amount

    def user(self, parts: Sequence[Text | Image]) -> Json:
        content = [
            {"text": part.text}
            if isinstance(part, Text)
            else {"inlineData": {"mimeType": part.media_type, "data": base64(part)}}
            for part in parts
        ]
        return {"role": "user", "parts": content}

    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        content: list[Json] = []
        responses: list[Json] = []
        for part in turn.parts:
            opaque = getattr(part, "opaque", None) or {}
            signature = opaque.get("signature")
            if isinstance(part, ToolCall):
                if not responses and turn.origin != self.spec:  # only a turn's first call must be signed
                    signature = UNSIGNED
                # Only ids that Gemini made are sent. It pairs the other calls with their results by name and order.
                function = without_nones({"id": opaque.get("id"), "name": part.name})
                call = {**function, "args": parse_arguments(part.arguments)}
                content.append(without_nones({"functionCall": call, "thoughtSignature": signature}))
                result = results[len(responses)]
                outcome = {"error" if result.is_error else "output": result.content}
                responses.append({"functionResponse": {**function, "response": outcome}})
            elif isinstance(part, Reasoning) and signature:
                content.append({"text": part.text, "thought": True, "thoughtSignature": signature})
            elif isinstance(part, Text) and (part.text or signature):
                content.append(without_nones({"text": part.text, "thoughtSignature": signature}))
        model_turn = {"role": "model", "parts": content}
        return [model_turn, {"role": "user", "parts": responses}] if responses else [model_turn]


class _Call(WireStruct):
    id: str | None = None
    name: str | None = None
    args: Any = None


class _Part(WireStruct, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(WireStruct):
    parts: list[_Part] | None = None


class _Candidate(WireStruct, rename="camel"):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None


class _Usage(WireStruct, rename="camel"):
    prompt_token_count: Count = None
    candidates_token_count: Count = None
    cached_content_token_count: Count = None
    thoughts_token_count: Count = None


class _Feedback(WireStruct, rename="camel"):
    block_reason: str | None = None


class _Chunk(EventData, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    model_version: str | None = None
    prompt_feedback: _Feedback | None = None


_FILTERED = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "LANGUAGE", "IMAGE_SAFETY")


class ReplyReader(Reader):
    decoder = msgspec.json.Decoder(_Chunk)

    def __init__(self) -> None:
        super().__init__()
        self._key = 0
        """The key of the current block. Neighbouring pieces of text share one."""

    def read(self, event: _Chunk) -> None:
        self.served_model = event.model_version or self.served_model
        if event.usage_metadata:
            self._read_usage(event.usage_metadata)
        if event.prompt_feedback and event.prompt_feedback.block_reason:
            self.fail(f"The prompt was blocked: {event.prompt_feedback.block_reason}.", "filtered")
        for candidate in event.candidates or ():
            if not candidate.index:  # only the first candidate is the reply
                self._read_candidate(candidate)

    def _read_candidate(self, candidate: _Candidate) -> None:
        if candidate.content:
            for part in candidate.content.parts or ():
                self._read_part(part)
        reason = candidate.finish_reason
        if reason == "STOP":
            self.finish_with("stop", closed=False)
        elif reason in ("MAX_TOKENS", "CONTINUATION"):
            self.finish_with("length", closed=False)
        elif reason in _FILTERED:
            self.finish_with("filtered", closed=False)
        elif reason and reason != "FINISH_REASON_UNSPECIFIED":
            self.fail(f"The reply ended with {reason}. {candidate.finish_message or ''}", "malformed")

    def _read_part(self, part: _Part) -> None:
        call, signature = part.function_call, part.thought_signature
        kind = Reasoning if part.thought else Text
        if not call and not signature:
            self.reply.add_text(self._key, part.text, kind)
            return
        # A call or a signed part gets a block of its own, because it must be sent back exactly as it came.
        own_key = self._key + 1
        self._key += 2
        if call:
            block = self.reply.add_call(own_key, call_id=call.id, name=call.name, arguments=call.args)
            block.opaque = without_nones({"id": call.id or None, "signature": signature})
        else:
            self.reply.add_text(own_key, part.text, kind)
            self.reply.block(kind, own_key).opaque = {"signature": signature}
        self.reply.count_size(len(signature or ""))

    def _read_usage(self, new: _Usage) -> None:
        """These are running totals, and an event may leave some out."""
        if new == _Usage():
            return
        old = self.usage or Usage()
        thoughts = new.thoughts_token_count or old.reasoning_tokens
        answer = new.candidates_token_count or old.output_tokens - old.reasoning_tokens
        self.usage = Usage(
            input_tokens=new.prompt_token_count or old.input_tokens,
            output_tokens=answer + thoughts,
            cache_read_tokens=new.cached_content_token_count or old.cache_read_tokens,
            reasoning_tokens=thoughts,
        )
