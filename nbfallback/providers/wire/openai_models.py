"""Which settings OpenAI's models take, on either protocol. They answer 400 to the others."""

import re

from nbfallback.messages import Json
from nbfallback.providers.settings import Settings


def can_reason(model: str) -> bool:
    return not re.match(r"(ft:)?(chat)?gpt-[34]|gpt-[\d.]+-chat", model)


def effort(model: str, settings: Settings) -> str | None:
    return settings.reasoning_effort if can_reason(model) else None


def sampling(model: str, settings: Settings) -> Json:
    """`temperature` and `top_p`, unless this is one of OpenAI's models and it will reason."""
    if re.match(r"o\d|gpt-[5-9]", model) and can_reason(model):
        off_by_default = re.match(r"gpt-5\.[1-4](?!.*(pro|codex))", model)
        if settings.reasons or (settings.reasoning_effort is None and not off_by_default):
            return {}
    return {"temperature": settings.temperature, "top_p": settings.top_p}
