"""Our rules for each family of models, compared with pydantic-ai's profiles and the SDKs' lists."""

import re
from pathlib import Path
from typing import get_args

import pytest

from nbfallback.providers.families import NEWEST, UNKNOWN, family_of

ROOT = Path(__file__).parents[2]


def known_to_pydantic_ai(provider):
    from pydantic_ai.models import known_model_names

    names = [name.partition(":")[2] for name in known_model_names() if name.startswith(f"{provider}:")]
    assert names
    return [name for name in names if not re.search("audio|image|banana|computer|daybreak|rosalind", name)]


def test_openais_families_agree_with_the_profiles():
    from openai.types import ChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    names = [name for name in get_args(ChatModel) if re.match(r"gpt-\d|o\d", name)]
    for name in [*names, *known_to_pydantic_ai("openai"), "gpt-5-pro", "gpt-5.5-pro", "gpt-5.3-codex"]:
        ours, theirs = family_of(name), OpenAIProvider.model_profile(name)
        assert ours.maker == "openai", name
        assert bool(ours.efforts) == theirs["supports_thinking"], name
        assert ours.reasons_by_default == theirs["thinking_enabled_by_default"], name
        assert ours.cache_breakpoints == theirs["openai_supports_prompt_cache_breakpoints"], name
        assert ours.needs_responses or not theirs["openai_chat_function_tools_require_reasoning_off"], name
        assert set(ours.image_types) in (set(), theirs["supported_image_media_types"]), name
        if "openai_reasoning_efforts" in theirs:
            assert set(ours.efforts) == theirs["openai_reasoning_efforts"], name
        elif ours.efforts:
            assert ("none" in ours.efforts) == theirs["openai_supports_reasoning_effort_none"], name
            assert ("minimal" in ours.efforts) == theirs["openai_supports_minimal_reasoning_effort"], name
            assert ("max" in ours.efforts) == theirs["openai_responses_supports_max_reasoning_effort"], name


def test_claudes_families_agree_with_the_profiles():
    from anthropic.types import Model
    from pydantic_ai.profiles.anthropic import anthropic_model_profile

    older = ["claude-sonnet-4-5", "claude-opus-4-1", "claude-sonnet-4-20250514"]
    for name in [*get_args(get_args(Model)[0]), *known_to_pydantic_ai("anthropic"), *older]:
        ours, theirs = family_of(name), anthropic_model_profile(name)
        assert ours.takes_budget != theirs["anthropic_supports_adaptive_thinking"], name
        assert ("none" in ours.efforts) != theirs["thinking_always_enabled"], name
        assert ours.reasons_by_default == theirs["thinking_enabled_by_default"], name
        assert ours.binds_thinking == theirs["anthropic_binds_thinking_blocks"], name
        assert (ours.thinking_off == "between_tools") == theirs["anthropic_disables_thinking_with_between_tools"], name
        assert (ours.sampling == "never") == theirs["anthropic_disallows_sampling_settings"], name
        assert ours.max_output_tokens == theirs["anthropic_max_output_tokens"], name
        assert (ours.schema == "always") == theirs["supports_json_schema_output"], name
        assert ours.max_schema_unions == theirs["anthropic_max_strict_union_parameters"], name
        assert set(ours.image_types) == theirs["supported_image_media_types"], name
        if not ours.takes_budget:
            assert ("xhigh" in ours.efforts) == theirs["anthropic_supports_xhigh_effort"], name
            assert ("max" in ours.efforts) == theirs["anthropic_supports_max_effort"], name


def test_geminis_families_agree_with_the_profiles():
    from pydantic_ai.profiles.google import GOOGLE_THINKING_LEVELS, google_model_profile

    older = ["gemini-2.0-flash", "gemini-2.5-flash", "gemini-2.5-flash-lite", "gemini-2.5-pro", "gemini-3-pro-preview"]
    for name in [*known_to_pydantic_ai("google"), *older, "gemini-3.5-flash", "gemini-3.7-flash"]:
        ours, theirs = family_of(name), google_model_profile(name)
        assert bool(ours.efforts) == theirs["supports_thinking"], name
        assert ours.reasons_by_default == theirs["thinking_enabled_by_default"], name
        assert (ours.schema == "always") == theirs["google_supports_tool_combination"], name
        assert set(ours.image_types) == theirs["supported_image_media_types"], name
        in_results = set(theirs["google_supported_mime_types_in_tool_returns"]) - {"text/plain"}
        assert set(ours.result_media_types) == in_results, name
        if theirs["google_supports_thinking_level"]:
            levels = theirs.get("google_thinking_levels", GOOGLE_THINKING_LEVELS)
            assert {effort.upper() for effort in ours.efforts} == levels, name
        elif ours.efforts:
            assert ours.takes_budget, name
            assert ("none" in ours.efforts) != theirs["thinking_always_enabled"], name


def test_the_families_that_mistral_serves_agree_with_the_profiles():
    from pydantic_ai.providers.mistral import MistralProvider

    others = ["mistral-small-2506", "mistral-small-2603", "mistral-medium-3-5", "mistral-large-2512", "codestral-2508"]
    guests = ["zai-glm-5-3", "zai-glm-5-3-flash", "glm-5-latest", "deepseek-v4-1-flash-1017"]
    for name in [*known_to_pydantic_ai("mistral"), *others, *guests]:
        ours, theirs = family_of(name), MistralProvider.model_profile(name)
        usual = {"none", "high"} if theirs.get("supports_thinking") else set()
        assert set(ours.efforts) == theirs.get("mistral_reasoning_efforts", usual), name
        assert (ours.image_types != ()) == theirs.get("supports_image_input", True), name


def test_groks_families_agree_with_the_profiles():
    from pydantic_ai.profiles.grok import grok_model_profile

    for name in [*known_to_pydantic_ai("xai"), "grok-4.20-0309-non-reasoning", "grok-4.5", "grok-code-fast-1"]:
        ours, theirs = family_of(name), grok_model_profile(name)
        assert set(ours.efforts) == theirs["grok_reasoning_efforts"], name
        assert ours.takes_stop == theirs["grok_supports_stop_sequences"], name
        assert set(ours.image_types) <= theirs["supported_image_media_types"], name


def test_no_model_that_reads_images_is_taken_for_a_text_model():
    from pydantic_ai.providers._openrouter_input_modalities import OPENROUTER_INPUT_MODALITIES

    refused = [name for name in OPENROUTER_INPUT_MODALITIES if family_of(name).image_types == ()]
    assert len(refused) > 10
    assert [name for name in refused if "image" in OPENROUTER_INPUT_MODALITIES[name]] == []


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("us.anthropic.claude-opus-4-6-v1:0", "claude-opus-4-6"),
        ("global.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5"),
        ("arn:aws:bedrock:us-east-1:1:inference-profile/eu.anthropic.claude-sonnet-5-5", "claude-sonnet-5-5"),
        ("claude-opus-4-5@20251101", "claude-opus-4-5"),
        ("anthropic/claude-sonnet-4.6:thinking", "claude-sonnet-4-6"),
        ("claude-4.5-haiku", "claude-haiku-4-5"),
        ("databricks-claude-opus-4-8", "claude-opus-4-8"),
        ("publishers/google/models/gemini-2.5-pro", "gemini-2.5-pro"),
        ("openai/gpt-6-luna", "gpt-6-luna"),
        ("Prod_GPT-5-4-mini", "gpt-5.4"),
        ("team-gpt4o", "gpt-4o"),
        ("gpt-35-turbo", "gpt-3.5-turbo"),
        ("ft:gpt-4.1-mini-2025-04-14:acme::x1", "gpt-4.1"),
        ("openai.gpt-oss-120b-1:0", "gpt-oss:20b"),
        ("accounts/fireworks/models/llama-v3p3-70b-instruct", "llama3.3:70b"),
    ],
)
def test_a_family_is_found_however_a_provider_spells_the_name(spelling, name):
    assert family_of(spelling) == family_of(name) != UNKNOWN
    assert family_of(spelling) not in NEWEST.values()


@pytest.mark.parametrize(
    ("name", "maker"),
    [
        *[(name, "openai") for name in ("gpt-7", "gpt-6.4-luna", "gpt-5.7", "gpt-10-mini", "o5")],
        *[(name, "anthropic") for name in ("claude-opus-5-7", "claude-haiku-6", "claude-ballad-6-1")],
        *[(name, "google") for name in ("gemini-5-flash", "gemini-flash-latest", "gemini-3.9-flash")],
        ("grok-5", "xai"),
    ],
)
def test_a_model_that_is_newer_than_the_table_gets_the_newest_rules(name, maker):
    assert family_of(name) == family_of("unheard-of", maker) == NEWEST[maker]


@pytest.mark.parametrize("name", ["m", "", "gpt2", "gpt4all", "marco-o1", "Qwen3.5-27B-Claude-4.6-Opus-Distilled"])
def test_another_makers_model_is_not_taken_for_one_with_a_like_name(name):
    assert family_of(name).maker is None


def deprecated_models():
    from anthropic.resources.messages.messages import DEPRECATED_MODELS
    from openai.types.shared import chat_model
    from pydantic_ai.providers import _model_deprecations as listed

    notice = Path(chat_model.__file__).read_text().partition("Deprecated values:")[2]
    of_openai = set(re.findall(r'"([\w.-]+)"', notice))
    assert "gpt-4o" in of_openai
    return {*of_openai, *DEPRECATED_MODELS, *listed.OPENAI_MODEL_DEPRECATIONS, *listed.GEMINI_API_MODEL_DEPRECATIONS}


def test_no_example_names_a_deprecated_model():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.*"), *ROOT.glob("nbfallback/**/*.py")]
    deprecated, named = deprecated_models(), set()
    for file in files:
        if file.name not in ("families.py", "changelog.md"):  # these speak of old models on purpose
            words = re.findall(r"\b(?:gpt-|claude-|gemini-|(?<=/)o\d)[\w.-]*(?<![.-])", file.read_text("utf-8"))
            named |= {(file.name, word) for word in words}
    assert named
    assert [(file, word) for file, word in named if word in deprecated] == []
