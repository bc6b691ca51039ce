"""What each family of models takes, as data. What a server takes, whichever model it runs, is a `Dialect`.

The rules come from the vendors' SDKs and from pydantic-ai's model profiles, and a test compares them with those.
A model that is newer than this table gets the rules of its maker's newest family.
"""

import re
from functools import lru_cache
from typing import Literal

from msgspec.structs import replace

from nbfallback.messages import Value
from nbfallback.providers.settings import EFFORTS, Effort

Maker = Literal["openai", "anthropic", "google", "mistral", "xai"]

_USUAL_IMAGES = ("image/png", "image/jpeg", "image/webp", "image/gif")


class Family(Value, frozen=True):
    """The defaults are for a model of which nothing is known. It is sent what the user gave."""

    maker: Maker | None = None
    needs_responses: bool = False
    """On Chat Completions it is not served at all, or refuses tools while it reasons."""

    efforts: tuple[Effort, ...] = EFFORTS
    """The reasoning efforts that it takes. There are none if it has no such setting."""
    reasons_by_default: bool = False
    takes_budget: bool = False
    """It takes a number of tokens to think for, in place of an effort."""
    thinking_off: Literal["disabled", "between_tools"] = "disabled"
    """Claude's word for the effort `none`."""
    binds_thinking: bool = False
    """It ties its thinking to the system prompt and tools, and refuses that thinking once they have changed."""

    sampling: Literal["always", "without_reasoning", "never"] = "always"
    """When it takes `temperature` and `top_p`."""
    temperature_alone: bool = False
    """It takes `temperature` only up to 1, and not together with `top_p`."""
    takes_stop: bool = True
    max_output_tokens: int | None = None

    schema: Literal["always", "without_tools", "never"] = "always"
    """When it can be held to an output schema."""
    recursive_schemas: bool = True
    max_schema_unions: int | None = None
    max_schema_depth: int | None = None
    max_schema_fields: int | None = None

    image_types: tuple[str, ...] | None = None
    """None if any may be tried."""
    reads_pdf: bool = True
    result_media_types: tuple[str, ...] = ()
    """What it takes inside a tool's result. Other media follow the result, in a user's turn."""

    cache_breakpoints: bool = False
    """Writing to its prompt cache costs extra, and a request says what to write."""


def _efforts(least: Effort, most: Effort) -> tuple[Effort, ...]:
    return EFFORTS[EFFORTS.index(least) : EFFORTS.index(most) + 1]


UNKNOWN = Family()
_TEXT_ONLY = Family(image_types=(), reads_pdf=False)

_GPT_4 = Family(
    "openai",
    efforts=(),
    max_schema_depth=10,
    max_schema_fields=5000,
    image_types=_USUAL_IMAGES,
    result_media_types=(*_USUAL_IMAGES, "application/pdf"),
)
_O_SERIES = replace(_GPT_4, efforts=_efforts("low", "high"), reasons_by_default=True, sampling="without_reasoning")
_GPT_5_2 = replace(_O_SERIES, efforts=("none", *_efforts("low", "xhigh")), reasons_by_default=False)
_GPT_6 = replace(_O_SERIES, efforts=_efforts("low", "max"), needs_responses=True, cache_breakpoints=True)

_CLAUDE_3 = Family(
    "anthropic",
    efforts=(),
    sampling="without_reasoning",
    temperature_alone=True,
    schema="never",
    recursive_schemas=False,
    max_schema_unions=16,
    image_types=_USUAL_IMAGES,
    result_media_types=(*_USUAL_IMAGES, "application/pdf"),
    cache_breakpoints=True,
)
_CLAUDE_4 = replace(_CLAUDE_3, efforts=EFFORTS, takes_budget=True)
_CLAUDE_4_6 = replace(
    _CLAUDE_3, efforts=("none", "low", "medium", "high", "max"), schema="always", max_output_tokens=128_000
)
_CLAUDE_4_7 = replace(_CLAUDE_4_6, efforts=("none", *_efforts("low", "max")), sampling="never")
_CLAUDE_5 = replace(_CLAUDE_4_7, reasons_by_default=True)
_CLAUDE_5_6 = replace(_CLAUDE_5, efforts=_efforts("low", "max"), binds_thinking=True)

_GEMINI_2 = Family(
    "google",
    efforts=(),
    schema="without_tools",
    image_types=(*_USUAL_IMAGES, "image/heic", "image/heif", "image/avif", "image/bmp"),
)
_GEMINI_2_5 = replace(_GEMINI_2, efforts=EFFORTS, takes_budget=True, reasons_by_default=True)
_GEMINI_3 = replace(
    _GEMINI_2,
    efforts=_efforts("minimal", "high"),
    reasons_by_default=True,
    schema="always",
    result_media_types=("image/png", "image/jpeg", "image/webp", "application/pdf"),
)
_GEMINI_4 = replace(_GEMINI_3, efforts=_efforts("low", "high"))

_MISTRAL = Family("mistral", efforts=())
_MISTRAL_LARGE_4 = replace(_MISTRAL, efforts=_efforts("low", "high"))
_GROK = Family("xai", efforts=(), takes_stop=False, image_types=("image/png", "image/jpeg", "image/webp"))
_GROK_4_5 = replace(_GROK, efforts=_efforts("low", "high"))

NEWEST: dict[Maker, Family] = {
    "openai": _GPT_6,
    "anthropic": _CLAUDE_5_6,
    "google": _GEMINI_4,
    "mistral": _MISTRAL_LARGE_4,
    "xai": _GROK_4_5,
}

FAMILIES: dict[str, Family] = {
    r"gpt-oss": replace(_TEXT_ONLY, efforts=_efforts("low", "high")),
    r"gpt-(3\.?5|4(-32k|-0314|-0613)?$)": replace(_GPT_4, image_types=(), reads_pdf=False, schema="never"),
    r"gpt-4-(turbo|\d{4}-preview)": replace(_GPT_4, schema="never"),
    r"(chat)?gpt-?4(o|\.?[15])?(?!all)|gpt-5-(chat|search)": _GPT_4,
    r"^(ft:)?o[13]-mini": replace(_O_SERIES, image_types=(), reads_pdf=False),
    r"^(ft:)?o[134]-(pro|(mini-)?deep)|codex-mini|gpt-5(\.1)?-codex": replace(_O_SERIES, needs_responses=True),
    r"^(ft:)?o[134]": _O_SERIES,
    r"gpt-5-pro": replace(_O_SERIES, efforts=("high",), needs_responses=True),
    r"gpt-5\.[245]-pro": replace(_O_SERIES, efforts=_efforts("medium", "xhigh"), needs_responses=True),
    r"gpt-5\.[123]-chat": replace(_O_SERIES, efforts=("medium",)),
    r"gpt-5": replace(_O_SERIES, efforts=_efforts("minimal", "high")),
    r"gpt-5\.1": replace(_GPT_5_2, efforts=("none", *_efforts("low", "high"))),
    r"gpt-5\.[23]-codex|gpt-5\.4": replace(_GPT_5_2, needs_responses=True),
    r"gpt-5\.[23]": _GPT_5_2,
    r"gpt-5\.5": replace(_GPT_5_2, needs_responses=True, reasons_by_default=True),
    r"gpt-(5\.6|6-sol|6-luna|6\.1-terra)": replace(_GPT_6, efforts=("none", *_efforts("low", "max"))),
    r"gpt-?([5-9]|\d\d)(\.\d+)?|^o[5-9]": NEWEST["openai"],
    #
    r"claude-[a-z]+-3": replace(_CLAUDE_3, max_output_tokens=4096),
    r"claude-[a-z]+-3\.5": replace(_CLAUDE_3, max_output_tokens=8192),
    r"claude-[a-z]+-(3\.7|4|4\.0)": _CLAUDE_4,
    r"claude-opus-4\.1": replace(_CLAUDE_4, schema="always"),
    r"claude-[a-z]+-4\.5": replace(_CLAUDE_4, schema="always", max_output_tokens=64_000),
    r"claude-[a-z]+-4\.6": _CLAUDE_4_6,
    r"claude-opus-4\.[78]": _CLAUDE_4_7,
    r"claude-(opus|sonnet)-5": _CLAUDE_5,
    r"claude-haiku-5\.5": replace(_CLAUDE_5, binds_thinking=True),
    r"claude-sonnet-5\.5": replace(_CLAUDE_5, binds_thinking=True, thinking_off="between_tools"),
    r"claude-(fable-5|mythos-5|mythos-5\.1)": replace(_CLAUDE_5_6, binds_thinking=False),
    r"claude": NEWEST["anthropic"],
    #
    r"gemini-(1\.[05]|2\.0|2\.5-flash-image)": _GEMINI_2,
    r"gemini-2\.5-flash-lite": replace(_GEMINI_2_5, reasons_by_default=False),
    r"gemini-2\.5-pro": replace(_GEMINI_2_5, efforts=_efforts("minimal", "max")),
    r"gemini-2\.5": _GEMINI_2_5,
    r"gemini-3\.1-flash(-lite)?-image": replace(_GEMINI_3, efforts=("minimal", "high"), reasons_by_default=False),
    r"gemini-3(\.[15])?-flash-lite": replace(_GEMINI_3, reasons_by_default=False),
    r"gemini-3(\.[156])?-flash": _GEMINI_3,
    r"gemini-3-pro": replace(_GEMINI_3, efforts=("low", "high")),
    r"gemini-4-(hydrogen|neon)": replace(_GEMINI_4, efforts=_efforts("low", "xhigh")),
    r"gemini-helium": replace(_GEMINI_4, efforts=_efforts("minimal", "xhigh")),
    r"gemini": NEWEST["google"],
    r"gemma-4": Family(efforts=("minimal", "high")),
    r"gemma-?[23]": Family(efforts=()),
    #
    r"(code|dev)stral|voxtral|mistral-code": replace(_MISTRAL, image_types=()),
    r"ministral|pixtral|mixtral|mistral-(nemo|saba|7b)|m(agi|i)stral-[a-z]+-2[3-5]\d\d": _MISTRAL,
    r"m(agi|i)stral-(small|medium)": replace(_MISTRAL, efforts=("none", "high")),
    r"mistral-large": NEWEST["mistral"],
    r"^zai-glm-5\.3-flash": Family(efforts=("low", "high")),
    r"^(zai-glm-(5|5\.3|latest)|glm-5-latest)": Family(efforts=("low", "high"), image_types=()),
    #
    r"grok-3-mini": replace(_GROK, efforts=("none", "low", "high")),
    r"grok-(3|4-0709|4(\.1)?-fast|4\.3|latest)": replace(_GROK, efforts=("none", *_efforts("low", "high"))),
    r"grok-4\.20.*non-reasoning": replace(_GROK, takes_stop=True),
    r"grok-(2|4|4\.20|code|build-0\.1)": _GROK,
    r"grok": NEWEST["xai"],
    #
    r"deepseek-v4\.1-flash-1017": Family(efforts=("none", "low", "high", "xhigh")),
    r"deepseek-(chat|reasoner|r1|v3(\.\d)?|v4-(pro|flash))(?!.*vision)": _TEXT_ONLY,
    r"llama-?v?3\.[13](?!.*(vision|vl|nemotron))": replace(_TEXT_ONLY, efforts=()),
    # Open models that are tuned on another's answers carry its name too, as in `qwen3.5-claude-4.6-opus-distilled`.
    r"qwen|qwq|llama|glm|deepseek|kimi|minimax|phi-?\d|smol": Family(reads_pdf=False),
    r"gemma": UNKNOWN,
}
"""The pattern that matches earliest in a name gives its family, and of those the first. Versions match whole."""


@lru_cache(maxsize=256)
def family_of(model: str, maker: Maker | None = None) -> Family:
    """The rules for a model, as any provider spells it.

    Args:
        maker: Who made the model, if the endpoint serves only their models. It decides for a name that says nothing.
    """
    name = _plain_name(model)
    family, earliest = NEWEST[maker] if maker else UNKNOWN, len(name)
    for pattern, candidate in FAMILIES.items():
        found = re.search(rf"(?<![a-z0-9])(?:{pattern})(?!(?<=\d)\.?\d)", name)
        if found and found.start() < earliest:
            family, earliest = candidate, found.start()
    return family


def _plain_name(model: str) -> str:
    """Spell a name as `FAMILIES` does: `anthropic/claude-3-5-haiku` becomes `claude-haiku-3.5`."""
    name = model.lower().rpartition("/")[2].replace("_", "-")
    name = re.sub(r"(?<![\d.])(\d)[-p](\d)(?![\db])", r"\1.\2", name, count=1)
    return re.sub(r"claude-([\d.]+)-(opus|sonnet|haiku)", r"claude-\2-\1", name)


def nearest_effort(effort: Effort, taken: tuple[Effort, ...]) -> Effort | None:
    """The least of `taken` that is at least `effort`, so that a wish to reason never turns it off. Else the most."""
    enough = [level for level in taken if EFFORTS.index(level) >= EFFORTS.index(effort)]
    if enough:
        return enough[0]
    return taken[-1] if taken else None
