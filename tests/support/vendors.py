"""Scripts for `Upstream` that speak as each vendor does, and that refuse what it is known to refuse.

A vendor's first reply has signed reasoning, text, and two calls of `add` with ids that suit only itself.
Once it has seen results, it says "done".
"""

import json
import re
from itertools import groupby, pairwise

from tests.support.upstream import DONE, call, delta, finish, refusal, stream, text, usage

ARGUMENTS = ['{"a": 1, "b": 2}', '{"a": 3, "b": 4}']


class Vendor:
    provider: str
    model = "m"
    signed = True

    @property
    def spec(self):
        return f"{self.provider}/{self.model}"

    @property
    def signature(self):
        return f"SIGNED{self.provider.replace('-', '')}".ljust(24, "A")

    def __call__(self, request):
        try:
            signatures = set(re.findall(r"SIGNED\w+", request.body.decode()))
            require(signatures <= {self.signature}, "a foreign signature")
            answered = self.check(request.json)
        except (BrokenRuleError, LookupError, TypeError, ValueError) as error:
            return refusal(400, repr(error))
        return stream(*(self.says("done") if answered else self.calls()))


class BrokenRuleError(Exception):
    pass


def require(condition, fault):
    if not condition:
        raise BrokenRuleError(fault)


def require_calls(ids, id_rule, names):
    require(len(set(ids)) == len(ids), "a repeated id")
    require(all(re.fullmatch(id_rule, call_id) for call_id in ids), "a bad id")
    require(all(re.fullmatch(r"[\w-]{1,64}", name) for name in names), "a bad name")


class Chat(Vendor):
    provider = "groq"
    signed = False
    ids = ("x" * 90, "fn.add:0")
    id_rule = r"[A-Za-z0-9_-]{1,40}"
    reasoning_fields = frozenset()

    def thinks(self):
        return delta(reasoning="hm")

    def calls(self):
        calls = [call("add", ARGUMENTS[n], index=n, id=self.ids[n]) for n in (0, 1)]
        return [self.thinks(), text("Adding."), *calls, finish("tool_calls"), usage(7, 3), DONE]

    def says(self, words):
        return [delta(role="assistant"), text(words), finish(), usage(7, 3), DONE]

    def check(self, body):
        waiting, calls = [], []
        for message in body["messages"]:
            if message["role"] == "tool":
                require(waiting and waiting.pop(0) == message["tool_call_id"], "a result with no call")
                continue
            require(not waiting, "a call with no result")
            require(message.keys() <= {"role", "content", "tool_calls", *self.reasoning_fields}, "an unknown field")
            require(message["content"] or message.get("tool_calls"), "an empty message")
            calls += message.get("tool_calls", [])
            waiting = [past["id"] for past in message.get("tool_calls", [])]
        require(not waiting, "a call with no result")
        require_calls([past["id"] for past in calls], self.id_rule, [past["function"]["name"] for past in calls])
        require(all(isinstance(json.loads(past["function"]["arguments"]), dict) for past in calls), "bad arguments")
        return bool(calls)


class Mistral(Chat):
    provider = "mistral"
    signed = True
    ids = ("abcDEF123", "abcDEF124")
    id_rule = r"[A-Za-z0-9]{9}"

    def thinks(self):
        return text([{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}], "signature": self.signature}])

    def check(self, body):
        require(body.keys().isdisjoint({"stream_options", "max_completion_tokens", "seed"}), "an unknown field")
        roles = [message["role"] for message in body["messages"]]
        require(("tool", "user") not in pairwise(roles), "a user turn after a tool turn")
        return super().check(body)


class DeepSeek(Chat):
    provider = "deepseek"
    ids = ("0", "0")
    reasoning_fields = frozenset({"reasoning_content"})

    def thinks(self):
        return delta(reasoning_content="hm")

    def check(self, body):
        require(all("reasoning_content" in m for m in body["messages"] if "tool_calls" in m), "no reasoning")
        require(body.get("response_format", {}).get("type") != "json_schema", "a schema")
        return super().check(body)


class OpenRouter(Chat):
    provider = "openrouter"
    signed = True
    ids = (None, None)
    reasoning_fields = frozenset({"reasoning_details"})

    def thinks(self):
        detail = {"type": "reasoning.text", "text": "hm", "signature": self.signature, "index": 0}
        return delta(reasoning="hm", reasoning_details=[detail])


class Responses(Vendor):
    provider = "openai-responses"

    def items(self, *items):
        done = [{"type": "response.output_item.done", "output_index": n, "item": item} for n, item in enumerate(items)]
        ending = {"model": "m-1", "usage": {"input_tokens": 7, "output_tokens": 3}}
        return [{"type": "response.created", "response": {}}, *done, {"type": "response.completed", "response": ending}]

    def _message(self, words):
        content = [{"type": "output_text", "text": words}]
        return {"type": "message", "id": "msg_1", "phase": "commentary", "content": content}

    def calls(self):
        summary = [{"type": "summary_text", "text": "hm"}]
        thought = {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": self.signature}
        calls = [
            {"type": "function_call", "id": f"fc_{n}", "call_id": f"{n}" * 60, "name": "add", "arguments": ARGUMENTS[n]}
            for n in (0, 1)
        ]
        return self.items(thought, self._message("Adding."), *calls)

    def says(self, words):
        return self.items(self._message(words))

    def check(self, body):
        items = body["input"]
        require(body["store"] is False, "stored")
        for item, following in pairwise([*items, {}]):
            if item.get("type") == "reasoning":
                require(item["encrypted_content"] and following.get("id"), "reasoning without its following item")
        reasoned = any(item.get("type") == "reasoning" for item in items)
        require(reasoned or not any("id" in item for item in items), "an item without its reasoning")
        calls = [item for item in items if item.get("type") == "function_call"]
        ids = [item["call_id"] for item in calls]
        require(ids == [item["call_id"] for item in items if item.get("type") == "function_call_output"], "unpaired")
        require_calls(ids, r".{1,64}", [item["name"] for item in calls])
        return bool(calls)


class Anthropic(Vendor):
    provider = "anthropic"
    model = "claude-haiku-4-5"

    def blocks(self, stop_reason, *blocks):
        yield {"type": "message_start", "message": {"model": self.model, "usage": {"input_tokens": 7}}}
        for index, (start, *deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield from ({"type": "content_block_delta", "index": index, "delta": piece} for piece in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 3}}
        yield {"type": "message_stop"}

    def _text(self, words):
        return {"type": "text", "text": ""}, {"type": "text_delta", "text": words}

    def calls(self, stop_reason="tool_use"):
        thought = (
            {"type": "thinking", "thinking": ""},
            {"type": "thinking_delta", "thinking": "hm"},
            {"type": "signature_delta", "signature": self.signature},
        )
        calls = [
            (
                {"type": "tool_use", "id": f"toolu_{n}" + "x" * 50, "name": "add", "input": {}},
                {"type": "input_json_delta", "partial_json": ARGUMENTS[n]},
            )
            for n in (0, 1)
        ]
        return list(self.blocks(stop_reason, thought, self._text("Adding."), *calls))

    def says(self, words, stop_reason="end_turn"):
        return list(self.blocks(stop_reason, self._text(words)))

    def check(self, body):
        waiting, calls, opening = [], [], None
        for message in body["messages"]:
            blocks = message["content"]
            require(blocks and all(b["text"].strip() for b in blocks if b["type"] == "text"), "an empty block")
            require(all(b["signature"] for b in blocks if b["type"] == "thinking"), "unsigned thinking")
            results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            require(results == waiting, "unpaired")
            if message["role"] == "assistant":
                opening = opening or blocks[0]["type"]
            elif not results:
                opening = None
            calls += [block for block in blocks if block["type"] == "tool_use"]
            waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        require(not waiting and all(isinstance(block["input"], dict) for block in calls), "a bad call")
        require_calls([block["id"] for block in calls], r"[A-Za-z0-9_-]{1,64}", [block["name"] for block in calls])
        if body.get("thinking", {}).get("type") == "enabled":
            require(opening in (None, "thinking"), "a turn that did not begin with thinking")
            require(1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"], "a bad budget")
        return bool(calls)


class Gemini(Vendor):
    provider = "google"
    model = "gemini-3.5-flash"

    def parts(self, *parts, reason="STOP"):
        counts = {"promptTokenCount": 7, "candidatesTokenCount": 3}
        events = [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
        return [*events, {"candidates": [{"finishReason": reason}], "usageMetadata": counts}]

    def calls(self):
        first, second = ({"functionCall": {"name": "add", "args": json.loads(given)}} for given in ARGUMENTS)
        signed = {**first, "thoughtSignature": self.signature}
        return self.parts({"text": "hm", "thought": True}, {"text": "Adding."}, signed, second)

    def says(self, words, reason="STOP"):
        return self.parts({"text": words}, reason=reason)

    def check(self, body):
        waiting, answered = [], False
        for role, turns in groupby(body["contents"], lambda turn: turn["role"]):
            parts = [part for turn in turns for part in turn["parts"]]
            require(role in ("user", "model") and parts, "an empty turn")
            results = [part["functionResponse"] for part in parts if "functionResponse" in part]
            require([(r.get("id"), r["name"]) for r in results] == waiting, "unpaired")
            require(len(results) in (0, len(parts)), "results mixed with text")
            calls = [part for part in parts if "functionCall" in part]
            if calls:
                require(
                    calls[0]["thoughtSignature"] in (self.signature, "skip_thought_signature_validator"), "unsigned"
                )
                require(all(isinstance(part["functionCall"]["args"], dict) for part in calls), "bad arguments")
            waiting = [(part["functionCall"].get("id"), part["functionCall"]["name"]) for part in calls]
            answered = answered or bool(results)
        require(not waiting, "unpaired")
        return answered


PROTOCOLS = [Chat(), Responses(), Anthropic(), Gemini()]
VENDORS = [*PROTOCOLS, Mistral(), DeepSeek(), OpenRouter()]


def provider_of(vendor):
    return vendor.provider
