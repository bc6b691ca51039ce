"""The providers that are built in, as data."""

from typing import Literal

from msgspec.structs import replace

from nbfallback.messages import Value

Protocol = Literal["openai-chat", "openai-responses", "anthropic", "gemini"]


class Dialect(Value, frozen=True):
    """How a Chat Completions server differs from the plainest one."""

    limit_field: str = "max_tokens"
    seed_field: str = "seed"
    asks_for_usage: bool = True
    """It takes `stream_options`. Mistral refuses the field, and reports usage anyway."""
    schema: Literal["always", "without_tools", "json_mode", "never"] = "without_tools"
    """When it takes a JSON schema. Most servers enforce one as a grammar, which rules out tool calls."""
    needs_reasoning: bool = False
    """Every past tool call must come with `reasoning_content`, even another model's."""
    nested_effort: bool = False
    """It takes `reasoning: {effort}` in place of `reasoning_effort`."""
    mistral_history: bool = False
    """Call ids have exactly nine characters, and a user turn can't follow a tool turn."""


class Preset(Value, frozen=True):
    protocol: Protocol
    base_url: str | None
    key_names: tuple[str, ...] = ()
    """Environment variables that may hold the key. The first that is set wins."""
    base_url_name: str | None = None
    """The environment variable that replaces `base_url`."""
    api_path: str = ""
    """Added to a base URL that names no API version, since users give both forms."""
    key_header: str = "authorization"
    local: bool = False
    """It runs on the user's own hardware, so it needs no key and costs nothing."""
    price_list: str | None = None
    """The provider's id in genai-prices."""
    dialect: Dialect = Dialect()
    protocol_elsewhere: Protocol | None = None
    """The protocol to use when the base URL is not the vendor's own."""
    hosted_url: str | None = None
    """The paid service of a provider that is otherwise local."""


_OPENAI_DIALECT = Dialect(limit_field="max_completion_tokens", schema="always")
_OPENAI = Preset(
    "openai-responses",
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    "OPENAI_BASE_URL",
    price_list="openai",
    dialect=_OPENAI_DIALECT,
)


PRESETS: dict[str, Preset] = {
    "openai": replace(_OPENAI, protocol_elsewhere="openai-chat"),
    "openai-chat": replace(_OPENAI, protocol="openai-chat"),
    "openai-responses": _OPENAI,
    "anthropic": Preset(
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        "ANTHROPIC_BASE_URL",
        api_path="/v1",
        key_header="x-api-key",
        price_list="anthropic",
    ),
    "google": Preset(
        "gemini",
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "GOOGLE_GEMINI_BASE_URL",
        api_path="/v1beta",  # the `-latest` aliases exist only here
        key_header="x-goog-api-key",
        price_list="google",
    ),
    "mistral": Preset(
        "openai-chat",
        "https://api.mistral.ai",
        ("MISTRAL_API_KEY",),
        api_path="/v1",
        price_list="mistral",
        dialect=Dialect(seed_field="random_seed", asks_for_usage=False, mistral_history=True),
    ),
    "azure": Preset(
        "openai-chat",
        None,
        ("AZURE_OPENAI_API_KEY",),
        "AZURE_OPENAI_ENDPOINT",
        api_path="/openai/v1",
        key_header="api-key",
        price_list="azure",
        dialect=_OPENAI_DIALECT,
    ),
    "groq": Preset(
        "openai-chat",
        "https://api.groq.com",
        ("GROQ_API_KEY",),
        "GROQ_BASE_URL",
        api_path="/openai/v1",
        price_list="groq",
        dialect=Dialect(schema="never"),  # only a few of its models take one
    ),
    "openrouter": Preset(
        "openai-chat",
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        price_list="openrouter",
        dialect=Dialect(nested_effort=True),
    ),
    "deepseek": Preset(
        "openai-chat",
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        price_list="deepseek",
        dialect=Dialect(schema="json_mode", needs_reasoning=True),
    ),
    "ollama": Preset(
        "openai-chat",
        "http://localhost:11434",
        ("OLLAMA_API_KEY",),
        "OLLAMA_BASE_URL",
        api_path="/v1",
        local=True,
        hosted_url="https://ollama.com",
    ),
    "llamacpp": Preset(
        "openai-chat", "http://127.0.0.1:9931", ("LLAMACPP_API_KEY",), "LLAMACPP_BASE_URL", "/v1", local=True
    ),
    "vllm": Preset("openai-chat", "http://localhost:8000", ("VLLM_API_KEY",), "VLLM_BASE_URL", "/v1", local=True),
}

MODEL_FAMILIES = {
    "openai": ("gpt", "o1", "o3", "o4"),
    "anthropic": ("claude",),
    "google": ("gemini",),
    "mistral": ("mistral", "ministral", "magistral", "codestral"),
    "deepseek": ("deepseek",),
    "ollama": ("llama", "qwen", "gemma"),
}
"""How the names of a provider's models start. This is used only for suggestions in error messages."""
