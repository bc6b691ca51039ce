"""Where a provider is, from a base URL in any of the forms that users give one."""

import re
from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from nbfallback.errors import ModelError, UsageError
from nbfallback.providers import environment
from nbfallback.providers.failures import advised
from nbfallback.providers.presets import Preset

_FRAMING_HEADERS = {"content-length", "transfer-encoding", "accept-encoding"}
_OLLAMA_PORT = 11434


class Endpoint:
    """A provider's base URL, with the query and the headers that the user gave for it."""

    def __init__(
        self, provider: str, preset: Preset, base_url: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        self.provider, self.preset = provider, preset
        variable = environment.find(preset.base_url_names)
        configured = None
        if variable:
            configured = _ollama_url(variable.value) if variable.name == "OLLAMA_HOST" else variable.value
        url = base_url or configured or preset.base_url
        parts = _split_url(url, "base_url" if base_url else repr(variable))
        self.url = _api_root(parts, preset) if url else None
        """Free of credentials. None for a provider that has no usual URL and was given none."""
        self.query = parts.query
        self.own_headers = _checked_headers(headers or {})
        self.headers = {**_basic_auth(parts), **self.own_headers}
        self._password = unquote(parts.password or parts.username or "")

        self.is_hosted = self._is_at(preset.hosted_url)
        self.is_usual = self.is_hosted or self._is_at(preset.base_url)
        at_own_host = parts.scheme == "https" and re.fullmatch(preset.own_hosts or "", parts.hostname or "")
        self.is_vendor = self.is_usual or bool(at_own_host)
        if variable and variable.in_file and base_url:
            variable = None  # the file may be someone else's, so it can't vouch for a URL that is given in code
        self.variable = variable if self._is_at(configured) and not self.is_usual else None
        """The base-URL variable that names this URL, if one does."""

    def _is_at(self, url: str | None) -> bool:
        try:
            return url is not None and "://" in url and self.url == _api_root(urlsplit(url), self.preset)
        except ValueError:
            return False

    def missing_url(self) -> ModelError:
        names = self.preset.base_url_names
        message = f"{self.provider} has no endpoint. {environment.why_missing(names) or ''}"
        return advised(ModelError(message.strip(), kind="not_found"), f"Set {names[0]}, or give a base URL.")

    def secrets(self) -> list[str]:
        """What must be hidden if a server repeats it in an error."""
        values = [value for _, value in parse_qsl(self.query) if not re.match(r"\d{4}-\d\d-\d\d", value)]
        for header in self.headers.values():
            values += [header, *header.split()[1:]]  # also the token alone, without its "Bearer"
        # Most short values are switches, such as `1`, and hiding those would garble the message.
        return [self._password, *(value for value in values if len(value) >= 6)]


def _split_url(url: str | None, source: str) -> SplitResult:
    if not url:
        return urlsplit("")
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in parts.netloc:
            return parts
    except (ValueError, AttributeError):
        pass
    # The value is not repeated: it may hold a password, or be a key in the wrong place.
    raise UsageError(f"{source} is not a URL such as https://host/v1 or http://localhost:8000/v1.")


def _api_root(parts: SplitResult, preset: Preset) -> str:
    """The URL that a protocol's path is added to. Users give it with or without that path and the API version."""
    path = re.sub(r"/(chat/completions|responses|messages)$", "", parts.path.rstrip("/"))
    if preset.api_path and not re.search(r"/v\d\w*$|/deployments/", path):
        path = path.removesuffix(preset.api_path.rpartition("/")[0]) + preset.api_path
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{path}"


def _ollama_url(host: str) -> str:
    """`OLLAMA_HOST` also says where the server listens, so it may be `0.0.0.0`, `:11500` or a bare name."""
    scheme, _, address = host.rpartition("://")
    address, slash, path = address.partition("/")
    if address.count(":") > 1 and "[" not in address:
        address = f"[{address}]"
    if not scheme and not re.search(r":\d+$", address):
        address = f"{address}:{_OLLAMA_PORT}"
    if address == f"127.0.0.1:{_OLLAMA_PORT}":  # the usual server keeps its usual name, on which run ids depend
        address = f":{_OLLAMA_PORT}"
    address = re.sub(r"^(0\.0\.0\.0|\[::\]|)(?=:\d+$)", "localhost", address)
    return f"{scheme or 'http'}://{address}{slash}{path}"


def _basic_auth(parts: SplitResult) -> dict[str, str]:
    if not (parts.username or parts.password):
        return {}
    pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return {"authorization": f"Basic {b64encode(pair.encode()).decode()}"}


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise UsageError("Give headers as a dict of names and values.")
    checked = {str(name).lower(): environment.trim(str(value)) for name, value in headers.items() if value is not None}
    for name, value in checked.items():
        if not re.fullmatch(r"[a-z0-9!#$%&'*+.^_`|~-]+", name):
            raise UsageError("A header's name may hold only letters, digits and marks such as '-'.")
        if name in _FRAMING_HEADERS:
            raise UsageError(f"The header {name} is set by nbfallback. Leave it out.")
        if not re.fullmatch(r"[ -~]*", value):
            raise UsageError(f"The header {name} holds a line break or a character outside ASCII.")
    return checked
