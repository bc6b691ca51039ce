"""The providers that are built in, as data."""

from typing import Literal

from msgspec.structs import replace

from nbfallback.messages import Value
from nbfallback.providers.families import Maker
from nbfallback.providers.settings import EFFORTS, Effort

Protocol = Literal["openai-chat", "openai-responses", "anthropic", "gemini"]
AWS_REGION = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"
GOOGLE_LOCATION = r"global|us|eu|[a-z]+-[a-z]+\d+"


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
    greedy_needs_top_p: bool = False
    """It refuses a temperature of 0 unless `top_p` is 1."""
    efforts: tuple[Effort, ...] = EFFORTS
    """The reasoning efforts that it knows, whichever model it runs."""
    takes_reasoning: bool = False
    """What it streamed as `reasoning` is sent back with the calls that it led to."""
    documents: Literal["file", "document_url", "never"] = "file"
    """The type of the content part that holds a PDF."""
    converts_documents: bool = False
    """It turns a PDF into text for a model that can't read one."""
    cache_mark: Literal["cache_control", "prompt_cache_breakpoint"] | None = None
    """The field that marks the end of a prefix to cache."""


class Preset(Value, frozen=True):
    protocol: Protocol
    base_url: str | None
    """A cloud's has fields in braces, which are filled in for each request."""
    key_names: tuple[str, ...] = ()
    """Environment variables that may hold the key. The first that is set wins."""
    base_url_names: tuple[str, ...] = ()
    """Environment variables that replace `base_url`."""
    api_path: str = ""
    """Added to a base URL that names no API version, since users give both forms."""
    key_header: str = "authorization"
    local: bool = False
    """It runs on the user's own hardware, so it needs no key and costs nothing."""
    price_list: str | None = None
    """The provider's id in genai-prices."""
    dialect: Dialect = Dialect()
    hosted_url: str | None = None
    """The paid service of a provider that is otherwise local."""
    former_url: str | None = None
    """Where older versions of a local server listen."""
    own_hosts: str | None = None
    """A pattern of the hosts of a cloud, which has one for each region or customer."""
    maker: Maker | None = None
    """Who makes all the models at its usual URL, which decides the rules for a name that says nothing."""
    is_built_in: bool = True


_OPENAI_DIALECT = Dialect(
    limit_field="max_completion_tokens",
    schema="always",
    efforts=("none", "minimal", "low", "medium", "high", "xhigh"),  # `max` exists only in Responses
    cache_mark="prompt_cache_breakpoint",
)
_NO_DOCUMENTS = Dialect(documents="never")
_FOUR_EFFORTS: tuple[Effort, ...] = ("none", "low", "medium", "high")
_OPENAI = Preset(
    "openai-responses",
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    ("OPENAI_BASE_URL",),
    price_list="openai",
    maker="openai",
    dialect=_OPENAI_DIALECT,
)


PRESETS: dict[str, Preset] = {
    "openai": _OPENAI,
    "openai-chat": replace(_OPENAI, protocol="openai-chat"),
    "openai-responses": _OPENAI,
    "anthropic": Preset(
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        ("ANTHROPIC_BASE_URL",),
        api_path="/v1",
        key_header="x-api-key",
        price_list="anthropic",
        maker="anthropic",
    ),
    "google": Preset(
        "gemini",
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        ("GOOGLE_GEMINI_BASE_URL",),
        api_path="/v1beta",  # the `-latest` aliases exist only here
        key_header="x-goog-api-key",
        price_list="google",
        maker="google",
    ),
    "mistral": Preset(
        "openai-chat",
        "https://api.mistral.ai",
        ("MISTRAL_API_KEY",),
        api_path="/v1",
        price_list="mistral",
        maker="mistral",
        dialect=Dialect(
            seed_field="random_seed",
            asks_for_usage=False,
            mistral_history=True,
            greedy_needs_top_p=True,
            documents="document_url",
        ),
    ),
    "azure": Preset(
        "openai-chat",
        None,
        ("AZURE_OPENAI_API_KEY", "AZURE_API_KEY", "AZURE_OPENAI_AD_TOKEN", "AZURE_AD_TOKEN"),
        ("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE"),
        api_path="/openai/v1",
        key_header="api-key",
        price_list="azure",
        own_hosts=r"[\w-]+\.((openai|cognitiveservices|services\.ai)\.azure|api\.cognitive\.microsoft)\.com",
        dialect=replace(_OPENAI_DIALECT, documents="never"),
    ),
    "bedrock": Preset(
        "anthropic",
        "https://bedrock-runtime.{region}.amazonaws.com",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_BEDROCK_RUNTIME_ENDPOINT", "ANTHROPIC_BEDROCK_BASE_URL"),
        price_list="aws",
        own_hosts=rf"bedrock-runtime(-fips)?\.{AWS_REGION}\.amazonaws\.com",
    ),
    "vertex": Preset(
        "gemini",
        "https://{host}",
        base_url_names=("GOOGLE_VERTEX_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL"),
        price_list="google",
        own_hosts=r"([a-z0-9-]+-)?aiplatform(\.(us|eu)\.rep)?\.googleapis\.com",
    ),
    "groq": Preset(
        "openai-chat",
        "https://api.groq.com",
        ("GROQ_API_KEY",),
        ("GROQ_BASE_URL",),
        api_path="/openai/v1",
        price_list="groq",
        dialect=Dialect(schema="never", efforts=_FOUR_EFFORTS, documents="never"),  # few models take a schema
    ),
    "openrouter": Preset(
        "openai-chat",
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        price_list="openrouter",
        dialect=Dialect(nested_effort=True, converts_documents=True, cache_mark="cache_control"),
    ),
    "deepseek": Preset(
        "openai-chat",
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        price_list="deepseek",
        dialect=Dialect(schema="json_mode", needs_reasoning=True, documents="never"),
    ),
    "xai": Preset(
        "openai-chat",
        "https://api.x.ai",
        ("XAI_API_KEY",),
        api_path="/v1",
        price_list="x-ai",
        maker="xai",
        dialect=_NO_DOCUMENTS,
    ),
    "together": Preset(
        "openai-chat",
        "https://api.together.xyz",
        ("TOGETHER_API_KEY", "TOGETHER_AI_API_KEY", "TOGETHERAI_API_KEY"),
        api_path="/v1",
        price_list="together",
        dialect=_NO_DOCUMENTS,
    ),
    "fireworks": Preset(
        "openai-chat",
        "https://api.fireworks.ai",
        ("FIREWORKS_API_KEY", "FIREWORKS_AI_API_KEY"),
        api_path="/inference/v1",
        price_list="fireworks",
        dialect=_NO_DOCUMENTS,
    ),
    "cerebras": Preset(
        "openai-chat",
        "https://api.cerebras.ai",
        ("CEREBRAS_API_KEY",),
        api_path="/v1",
        price_list="cerebras",
        dialect=_NO_DOCUMENTS,
    ),
    "huggingface": Preset(
        "openai-chat",
        "https://router.huggingface.co",
        ("HF_TOKEN", "HUGGINGFACE_API_KEY"),
        api_path="/v1",
        dialect=_NO_DOCUMENTS,
    ),
    "ollama": Preset(
        "openai-chat",
        "http://localhost:11434",
        ("OLLAMA_API_KEY",),
        ("OLLAMA_BASE_URL", "OLLAMA_API_BASE", "OLLAMA_HOST"),
        api_path="/v1",
        local=True,
        hosted_url="https://ollama.com",
        dialect=Dialect(takes_reasoning=True, efforts=_FOUR_EFFORTS, documents="never"),
    ),
    "llamacpp": Preset(
        "openai-chat",
        "http://127.0.0.1:9931",
        ("LLAMACPP_API_KEY",),
        ("LLAMACPP_BASE_URL",),
        api_path="/v1",
        local=True,
        former_url="http://127.0.0.1:8080/v1",
        dialect=_NO_DOCUMENTS,
    ),
    "vllm": Preset(
        "openai-chat",
        "http://localhost:8000",
        ("VLLM_API_KEY", "HOSTED_VLLM_API_KEY"),
        ("VLLM_BASE_URL", "HOSTED_VLLM_API_BASE"),
        api_path="/v1",
        local=True,
        dialect=Dialect(takes_reasoning=True, documents="never"),
    ),
    "lmstudio": Preset(
        "openai-chat",
        "http://localhost:1234",
        ("LMSTUDIO_API_KEY", "LM_STUDIO_API_KEY"),
        ("LMSTUDIO_BASE_URL", "LM_STUDIO_API_BASE"),
        api_path="/v1",
        local=True,
        dialect=_NO_DOCUMENTS,
    ),
}

ALIASES = {
    "gemini": "google",
    "google-gla": "google",
    "vertex_ai": "vertex",
    "vertex_ai_beta": "vertex",
    "google-vertex": "vertex",
    "google-cloud": "vertex",
    "azure_ai": "azure",
    "azure-chat-openai": "azure",
    "anthropic-chat": "anthropic",
    "bedrock-chat": "bedrock",
    "mistralai": "mistral",
    "together_ai": "together",
    "togetherai": "together",
    "fireworks_ai": "fireworks",
    "huggingface_hub": "huggingface",
    "ollama_chat": "ollama",
    "hosted_vllm": "vllm",
    "lm_studio": "lmstudio",
}
"""What LiteLLM, `%%ai` and pydantic-ai call these providers."""

MODEL_FAMILIES = {
    "openai": ("gpt", "o1", "o3", "o4"),
    "anthropic": ("claude",),
    "google": ("gemini",),
    "mistral": ("mistral", "ministral", "magistral", "codestral"),
    "deepseek": ("deepseek",),
    "xai": ("grok",),
    "ollama": ("llama", "qwen", "gemma"),
}
"""How the names of a provider's models start. This is used only for suggestions in error messages."""
