"""Finds keys, checks them, and keeps them out of text."""

import os
import re
from collections.abc import Iterable
from urllib.parse import quote

from nbfallback.errors import UsageError
from nbfallback.providers.presets import PRESETS

_held: dict[str, str] = {}
_watched_names = {name for preset in PRESETS.values() for name in preset.key_names}
_watched_keys: set[str] = set()
_SHORTEST_KEY = 12
"""Anything shorter is a placeholder, such as `ollama`, that a text may hold by chance."""


def hold(name: str, key: str | None) -> None:
    """Remember a key for this process only, ahead of the environment variable `name`. None forgets it."""
    if key is None:
        _held.pop(name, None)
    else:
        _held[name] = key


def find(names: Iterable[str]) -> tuple[str, str] | None:
    """The first of these variables that has a value, and that value, trimmed."""
    for name in names:
        if key := trim(_held.get(name) or os.environ.get(name, "")):
            return name, key
    return None


def trim(key: str) -> str:
    """Drop what a file or the clipboard leaves around a key."""
    return key.strip(" \t\r\n\ufeff\u200b\xa0")


def is_sendable(key: str) -> bool:
    return re.fullmatch(r"[!-~]+", key) is not None


def variable_name(name: str) -> str:
    """Refuse a key that was given where its variable's name belongs, without repeating it."""
    if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII) or (len(name) > 24 and not name.isupper()):
        raise UsageError("api_key_name takes the name of an environment variable, such as MY_KEY, not a key.")
    return name


def public_url(url: str) -> str:
    """A URL without the parts that may hold credentials."""
    return re.sub(r"(?<=//)[^/?#]*@|[?#].*", "", url, flags=re.DOTALL)


def watch(names: Iterable[str], key: str | None) -> None:
    """Note where a model gets its key, for `redact_known`."""
    _watched_names.update(names)
    _watched_keys.update([key] if key else [])


def redact_known(text: str) -> str:
    """Hide every provider's usual key, and that of every model that this process has made."""
    if len(text) < _SHORTEST_KEY:
        return text
    found = [*_watched_keys, *(each[1] for name in list(_watched_names) if (each := find([name])))]
    return redact(text, (key for key in found if len(key) >= _SHORTEST_KEY))


def redact(text: str, secrets: Iterable[str]) -> str:
    """Hide each secret, also where a server has escaped it for a URL or for JSON."""
    forms = {form for secret in secrets for form in (secret, quote(secret, ""), secret.replace("/", r"\/"))}
    for form in sorted(forms, key=len, reverse=True):
        # A placeholder key such as `x` would otherwise be found inside every other word.
        pattern = re.escape(form) if len(form) >= 8 else rf"(?<!\w){re.escape(form)}(?!\w)"
        text = re.sub(pattern, "[redacted]", text) if form and form in text else text
    return text
