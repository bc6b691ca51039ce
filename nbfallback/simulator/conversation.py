"""A request as a simulated model reads it: the latest prompt, and what has happened since."""

from functools import cached_property

from nbfallback.messages import REPAIR_OPENING, Message, Request, ToolCall, ToolResult


def _is_prompt(message: Message) -> bool:
    return message.role == "user" and not message.text.startswith(REPAIR_OPENING)


class Conversation:
    def __init__(self, request: Request) -> None:
        self.request = request
        messages = request.messages
        prompts = (at for at in reversed(range(len(messages))) if _is_prompt(messages[at]))
        start = next(prompts, -1)
        self.prompt = messages[start].text if start >= 0 else ""
        self._since = messages[start + 1 :]
        self.replies = sum(message.role == "assistant" for message in self._since)

    @cached_property
    def exchanges(self) -> list[tuple[ToolCall, ToolResult]]:
        """Each tool call since the prompt, with its result."""
        calls = [call for message in self._since for call in message.tool_calls]
        results = [part for message in self._since for part in message.parts if isinstance(part, ToolResult)]
        return list(zip(calls, results, strict=False))

    @cached_property
    def quotes(self) -> dict[str, str]:
        """What scripted text can quote, by name."""
        parts = (part for message in self.request.messages for part in message.parts)
        results = [part for part in parts if isinstance(part, ToolResult)]
        return {result.name: result.content for result in results} | {
            "prompt": self.prompt,
            "result": results[-1].content if results else "",
            "results": ", ".join(result.content for _, result in self.exchanges),
        }
