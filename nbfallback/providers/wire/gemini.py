"""Google's Gemini protocol."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import msgspec

from nbfallback.messages import (
    FinishReason,
    Image,
    Json,
    Message,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from nbfallback.providers import schemas
from nbfallback.providers.handoff import parse_arguments
from nbfallback.providers.presets import Dialect
from nbfallback.providers.settings import THINKING_BUDGETS, Settings
from nbfallback.providers.wire.reader import Count, Frame, Reader, Shape
from nbfallback.providers.wire.writer import Writer, base64, present

UNSIGNED = "skip_thought_signature_validator"
"""What Gemini takes in place of a signature on a call that another model made."""


class RequestWriter(Writer):
    history_field = "contents"
    alternates = True

    def __init__(self, spec: str, model: str, settings: Settings, dialect: Dialect) -> None:
        super().__init__(spec, model.removeprefix("models/"), settings, dialect)
        self.path = f"/models/{quote(self.model, safe='')}:streamGenerateContent?alt=sse"
        self._before_3 = bool(re.match(r"gemini-[12]\b", self.model))

    def options(self, request: Request) -> Json:
        settings = self.settings
        output = None if request.tools and self._before_3 else request.output  # they can't do both at once
        system = request.system if output else schemas.system_with_schema(request)
        config = {
            "maxOutputTokens": settings.max_tokens,
            "temperature": settings.temperature,
            "topP": settings.top_p,
            "stopSequences": settings.stop or None,
            "seed": settings.seed,
            "thinkingConfig": self._thinking(),
            "responseMimeType": output and "application/json",
            "responseJsonSchema": output and output.schema,
        }
        tools = [
            {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.parameters}
            for tool in request.tools
        ]
        return {
            "systemInstruction": {"parts": [{"text": system}]} if system else None,
            "tools": [{"functionDeclarations": tools}] if tools else None,
            "generationConfig": present(config) or None,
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
        return {**amount, "includeThoughts": True} if self.settings.reasons else amount

    def user(self, parts: Sequence[Text | Image]) -> Json:
        said = [
            {"text": part.text}
            if isinstance(part, Text)
            else {"inlineData": {"mimeType": part.media_type, "data": base64(part)}}
            for part in parts
        ]
        return {"role": "user", "parts": said}

    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        said: list[Json] = []
        ids: list[str | None] = []
        for part in turn.parts:
            opaque = getattr(part, "opaque", None) or {}
            signature = opaque.get("signature")
            if isinstance(part, ToolCall):
                if not ids and turn.origin != self.spec:
                    signature = UNSIGNED
                ids.append(opaque.get("id"))  # only its own ids: it pairs the rest by name and order
                call = present({"id": ids[-1], "name": part.name, "args": parse_arguments(part.arguments)})
                said.append(present({"functionCall": call, "thoughtSignature": signature}))
            elif isinstance(part, Text | Reasoning) and (signature or (isinstance(part, Text) and part.text)):
                thought = isinstance(part, Reasoning) or None
                said.append(present({"text": part.text, "thought": thought, "thoughtSignature": signature}))
        answers = [
            {"functionResponse": present({"id": call_id, "name": result.name, "response": _outcome(result)})}
            for call_id, result in zip(ids, results, strict=True)
        ]
        return [{"role": "model", "parts": said}, *([{"role": "user", "parts": answers}] if answers else [])]


def _outcome(result: ToolResult) -> Json:
    return {"error" if result.is_error else "output": result.content}


class _Call(Shape):
    id: str | None = None
    name: str | None = None
    args: Any = None


class _Part(Shape, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(Shape):
    parts: list[_Part] | None = None


class _Candidate(Shape, rename="camel"):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None


class _Usage(Shape, rename="camel"):
    prompt_token_count: Count = None
    candidates_token_count: Count = None
    cached_content_token_count: Count = None
    thoughts_token_count: Count = None


class _Feedback(Shape, rename="camel"):
    block_reason: str | None = None


class _Chunk(Frame, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    model_version: str | None = None
    prompt_feedback: _Feedback | None = None


_FINISHES: dict[str, FinishReason] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    **dict.fromkeys(
        ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "LANGUAGE", "IMAGE_SAFETY"), "filtered"
    ),
}


class ReplyReader(Reader):
    decoder = msgspec.json.Decoder(_Chunk)

    def __init__(self) -> None:
        super().__init__()
        self._key = 0
        """Neighbouring pieces of text share it. A call or a signature has its own, to go back as it came."""
        self._counts = _Usage()

    def read(self, frame: _Chunk) -> None:
        self.served_model = frame.model_version or self.served_model
        if frame.usage_metadata:
            self._read_usage(frame.usage_metadata)
        if frame.prompt_feedback and (blocked := frame.prompt_feedback.block_reason):
            self.fail(f"The prompt was blocked: {blocked}.", "filtered")
        for candidate in frame.candidates or ():
            if candidate.index:
                continue
            for part in (candidate.content.parts if candidate.content else None) or ():
                self._read_part(part)
            reason = candidate.finish_reason
            if reason in _FINISHES:
                self.finish_with(_FINISHES[reason], closed=False)
            elif reason and reason != "FINISH_REASON_UNSPECIFIED":
                self.fail(f"The reply ended with {reason}. {candidate.finish_message or ''}", "malformed")

    def _read_part(self, part: _Part) -> None:
        draft, call, signature = self.draft, part.function_call, part.thought_signature
        apart = bool(call or signature)
        self._key += apart
        if call:
            block = draft.call(self._key, call.id, call.name, call.args)
            block.opaque = present({"id": call.id or None, "signature": signature})
        else:
            (draft.reasoning if part.thought else draft.text)(self._key, part.text)
            if signature:
                draft.block(Reasoning if part.thought else Text, self._key).opaque = {"signature": signature}
        if apart:
            draft.spend(len(signature or ""))
            self._key += 1

    def _read_usage(self, new: _Usage) -> None:
        """These are running totals, and an event may leave some out."""
        old = self._counts
        if new == old:
            return
        counts = self._counts = _Usage(
            new.prompt_token_count or old.prompt_token_count,
            new.candidates_token_count or old.candidates_token_count,
            new.cached_content_token_count or old.cached_content_token_count,
            new.thoughts_token_count or old.thoughts_token_count,
        )
        thoughts = counts.thoughts_token_count or 0
        output = (counts.candidates_token_count or 0) + thoughts
        self.usage = Usage(counts.prompt_token_count or 0, output, counts.cached_content_token_count or 0, 0, thoughts)
