"""Finds keys, checks them, and keeps them and other secrets out of text."""

import json
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from urllib.parse import quote, quote_plus

from nbfallback.errors import UsageError
from nbfallback.providers import environment
from nbfallback.providers.environment import Variable
from nbfallback.providers.presets import PRESETS

_held: dict[str, str] = {}
_watched_names = {name for preset in PRESETS.values() for name in preset.key_names}
_watched_keys: set[str] = set()
_recent_tokens: deque[str] = deque(maxlen=256)
"""What functions and clouds have issued. Tokens expire, so a process that runs for months need not keep them all."""
_SHORTEST_KEY = 12
"""Anything shorter is a placeholder, such as `ollama`, that a text may hold by chance."""
_SECRET_NAME = re.compile(
    r"API_?KEY|SECRET(S|_?KEY)?(?![A-Z])|PASSWORD|PASSWD|PASSPHRASE|(ACCESS|AUTH|API|BEARER|BOT)_?TOKEN", re.IGNORECASE
)
# In lower case these are everyday words, as in a loop over tokens, so they count only as a setting is written.
_SECRET_SETTING = re.compile(
    r"(^|_)(TOKEN|CREDENTIALS?|PAT|PASS|WEBHOOK|(ACCESS|PRIVATE|APP|SUBSCRIPTION)_KEY)(_|$)|_PWD$"
)
_MAYBE_SECRET_SETTING = re.compile(r"(^|_)(KEY|APPID)(_|$)")
_ABOUT_A_SECRET = re.compile(
    r"_(NAME|PATH|FILE|DIR|TYPE|COLUMN|FIELD|HEADER|VAR|ENV)$|^AZURE_TOKEN_CREDENTIALS$", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,200}:)([^\s/@]{1,500})@")
_URL_SECRET = re.compile(
    r"([?&][\w-]{0,40}?(?:key|token|secret|password|appid|sig|signature)=)[^\s&#'\"]+", re.IGNORECASE
)


def hold(name: str, key: str | None) -> None:
    """Remember a key for this process only, ahead of the environment variable `name`. None forgets it."""
    if key is None:
        _held.pop(name, None)
    else:
        _held[name] = key


def find(names: Sequence[str]) -> Variable | None:
    """The key that is held or set under one of these names."""
    held = (Variable(name, _held[name]) for name in names if name in _held)
    return next(held, None) or environment.find(names)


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


def watch_token(token: str | None) -> None:
    if token and len(token) >= 8 and token not in _recent_tokens:
        _recent_tokens.append(token)


def recent_tokens() -> list[str]:
    return list(_recent_tokens)


@lru_cache(maxsize=10_000)
def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_SETTING.search(name)) and not _ABOUT_A_SECRET.search(name)


def looks_random(value: str) -> bool:
    """Whether it is one long word with both letters and digits, as keys are and as names and dates are not."""
    is_one_word = re.fullmatch(r"[\w.+/=-]{12,}", value) is not None
    return is_one_word and re.search(r"\d", value) is not None and re.search(r"[A-Za-z]", value) is not None


@lru_cache(maxsize=10_000)
def _may_name_a_secret(name: object) -> bool:
    return isinstance(name, str) and (is_secret_name(name) or _MAYBE_SECRET_SETTING.search(name) is not None)


def _is_secret(name: str, value: str) -> bool:
    if os.path.isabs(value):
        return False
    if not is_secret_name(name):
        return looks_random(value)
    # A short word, such as the password `postgres`, would be found in data by chance.
    return len(value) >= _SHORTEST_KEY or (len(value) >= 8 and not value.isalpha() and not value.isdigit())


def known_secrets() -> Iterator[tuple[str, str]]:
    """The name and value of each model's key, and of each secret-named variable that this process can see."""
    in_file = environment.dotenv()
    models_keys = [("a model's api_key", key) for key in [*_watched_keys, *_recent_tokens]]
    for variables in (_held, os.environ, in_file):
        names = _watched_names.intersection(list(variables))
        models_keys += [(name, environment.unquoted(variables.get(name, ""))) for name in names]
    yield from ((name, key) for name, key in models_keys if len(key) >= _SHORTEST_KEY)
    notebook = getattr(sys.modules.get("__main__"), "__dict__", {})
    for variables in (os.environ, in_file, notebook):
        for name in filter(_may_name_a_secret, list(variables)):
            value = variables.get(name)
            if isinstance(value, str):
                forms = {environment.trim(value), environment.unquoted(value)}
                yield from ((name, form) for form in forms if _is_secret(name, form))


def redact_known(text: str) -> str:
    """Hide every secret that this process knows of."""
    return redact(text, (secret for _, secret in known_secrets())) if len(text) >= 8 else text


def redact_error(text: str) -> str:
    """Also hide what only looks like a secret in a URL. An error is no data, so hiding too much does no harm."""
    text = _URL_PASSWORD.sub(r"\1[redacted]@", redact_known(text))
    return _URL_SECRET.sub(r"\1[redacted]", text)


def redact(text: str, secrets: Iterable[str]) -> str:
    """Hide each secret, also where a server has escaped it for a URL or for JSON."""
    forms = set()
    for secret in filter(None, secrets):
        forms |= {secret, quote(secret), quote(secret, ""), quote_plus(secret), secret.replace("/", r"\/")}
        forms.add(json.dumps(secret)[1:-1])
    for form in sorted(forms, key=len, reverse=True):
        if form in text:
            # A placeholder key such as `x` would otherwise be found inside every other word.
            pattern = re.escape(form) if len(form) >= 8 else rf"(?<!\w){re.escape(form)}(?!\w)"
            text = re.sub(pattern, "[redacted]", text)
    return text
