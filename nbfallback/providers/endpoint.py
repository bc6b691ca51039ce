"""Where a model's requests go, and with which credentials.

A vendor's key from the environment goes only to that vendor's URL or to its own base-URL variable. The key is
looked up for each request, so a model can be built, pickled and replayed without one.
"""

import os
import re
from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from nbfallback.errors import ModelError, UsageError
from nbfallback.providers import keys
from nbfallback.providers.presets import Preset

_FRAMING_HEADERS = {"content-length", "transfer-encoding", "accept-encoding"}


class Endpoint:
    def __init__(
        self,
        provider: str,
        preset: Preset,
        base_url: str | None,
        api_key: str | None,
        api_key_name: str | None,
        headers: Mapping[str, str] | None,
    ) -> None:
        if api_key is not None and (api_key_name or not isinstance(api_key, str)):
            raise UsageError("Give either api_key, as a string, or api_key_name.")
        self.provider, self.preset = provider, preset
        configured = os.environ.get(preset.base_url_name or "", "").strip()
        given = base_url or configured or preset.base_url
        parts = _split(given, "base_url" if base_url else preset.base_url_name) if given else None
        self.url = _api_root(parts, preset) if parts else None
        """Free of credentials. None for a provider that has no usual URL and was given none."""
        self.is_hosted = self._is(preset.hosted_url)
        self.is_vendor = self.is_hosted or self._is(preset.base_url) or self._is_azure()
        self._trusted = not base_url or self.is_hosted or self._is(preset.base_url) or self._is(configured)
        self._query = _query(parts) if parts else ""
        self._headers = {**_basic_auth(parts), **_checked_headers(headers or {})}
        self._passwords = [unquote(parts.password or parts.username or "")] if parts else []
        self._api_key = None if api_key is None else keys.trim(api_key)
        usual_names = preset.key_names if self._trusted else ()
        self._key_names = (keys.variable_name(api_key_name),) if api_key_name else usual_names
        signed = not self._headers.keys().isdisjoint({"authorization", preset.key_header})
        optional = signed or (preset.local and not self.is_hosted)
        self._needs_key = bool(api_key_name or (usual_names and not optional))
        keys.watch(self._key_names, self._api_key)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        keys.watch(self._key_names, self._api_key)

    def __repr__(self) -> str:
        return f"<Endpoint {self.url}>"

    def _is(self, url: str | None) -> bool:
        return bool(url and "://" in url) and self.url == _api_root(urlsplit(url or ""), self.preset)

    def _is_azure(self) -> bool:
        return self.provider == "azure" and bool(re.match(r"https://[^/]+\.azure\.com/", self.url or ""))

    def address(self, path: str) -> str:
        joint = "&" if "?" in path else "?"
        return f"{self.url}{path}{joint + self._query if self._query else ''}"

    def headers(self) -> dict[str, str]:
        """The key's header and the user's own. Raises if no request can be made."""
        if self.url is None:
            error = ModelError(f"{self.provider} has no endpoint.", kind="not_found")
            error.advice = f"Set {self.preset.base_url_name}, or give a base URL."
            raise error
        if (problem := self._key_problem()) is not None:
            raise problem
        if (found := self._find_key()) is None:
            return self._headers
        if self.preset.key_header == "authorization" or found[0].endswith("_AUTH_TOKEN"):
            return {"authorization": f"Bearer {found[1]}", **self._headers}
        return {self.preset.key_header: found[1], **self._headers}

    def _find_key(self) -> tuple[str, str] | None:
        return ("api_key", self._api_key) if self._api_key else keys.find(self._key_names)

    def _key_problem(self) -> ModelError | None:
        # Returned, not raised, so that no frame of the traceback holds the key.
        found = self._find_key()
        if found and not keys.is_sendable(found[1]):
            message = f"The key in {found[0]} holds a line break, a space or a character outside ASCII."
            advice = "Copy the key again."
        elif not found and self._needs_key:
            message = f"There is no key: {' or '.join(self._key_names)} is not set."
            advice = "Set it in the environment"
            usual = self._key_names == self.preset.key_names
            advice += f", or run `%agent login {self.provider}` in a notebook." if usual else "."
        else:
            return None
        error = ModelError(message, kind="auth")
        error.advice = advice
        return error

    def advice_on_refusal(self) -> str | None:
        """Why no key was sent, if the user may have expected one."""
        if self._trusted or not self.preset.key_names or self._find_key():
            return None
        name = self.preset.key_names[0]
        return f"{name} is not sent to another URL. Name this server's key with api_key_name (--api-key-name)."

    def secrets(self) -> list[str]:
        found = self._find_key()
        values = [value for _, value in parse_qsl(self._query) if not re.match(r"\d{4}-\d\d-\d\d", value)]
        values += [word for value in self._headers.values() for word in (value, *value.split()[1:])]
        # Most short values are switches, such as `1`, and hiding those would garble the message.
        return [*(found[1:] if found else ()), *self._passwords, *(v for v in values if len(v) >= 6)]


def _split(url: str, source: str | None) -> SplitResult:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in parts.netloc:
            return parts
    except (ValueError, AttributeError):
        pass
    # The value is not repeated: it may hold a password, or be a key in the wrong place.
    raise UsageError(f"{source or 'base_url'} is not a URL such as https://host/v1 or http://localhost:8000/v1.")


def _api_root(parts: SplitResult, preset: Preset) -> str:
    path = re.sub(r"/(chat/completions|responses|messages)$", "", parts.path.rstrip("/"))
    if preset.api_path and not re.search(r"/v\d\w*$|/deployments/", path):
        path = path.removesuffix(preset.api_path.rpartition("/")[0]) + preset.api_path
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{path}"


def _query(parts: SplitResult) -> str:
    version = os.environ.get("OPENAI_API_VERSION", "").strip()
    if version and "/openai/deployments/" in parts.path and not parts.query:
        return f"api-version={version}"
    return parts.query


def _basic_auth(parts: SplitResult | None) -> dict[str, str]:
    if parts is None or not (parts.username or parts.password):
        return {}
    pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return {"authorization": f"Basic {b64encode(pair.encode()).decode()}"}


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise UsageError("Give headers as a dict of names and values.")
    checked = {str(name).lower(): keys.trim(str(value)) for name, value in headers.items() if value is not None}
    for name, value in checked.items():
        if not re.fullmatch(r"[a-z0-9!#$%&'*+.^_`|~-]+", name):
            raise UsageError("A header's name may hold only letters, digits and marks such as '-'.")
        if name in _FRAMING_HEADERS:
            raise UsageError(f"The header {name} is set by nbfallback. Leave it out.")
        if not re.fullmatch(r"[ -~]*", value):
            raise UsageError(f"The header {name} holds a line break or a character outside ASCII.")
    return checked
