"""Which credentials a request carries: a key, what a function returns, or a cloud's own sign-in.

- Whatever is found in the environment goes only to the vendor, or to the URL in the vendor's base-URL variable.
- A URL that only `./.env` names gets nothing but a key from that same file.
- Credentials are looked up for each request, so a model can be built, pickled and replayed without any.
"""

import inspect
import re
from collections.abc import Awaitable, Callable

import anyio

from nbfallback.errors import ErrorKind, ModelError, UsageError
from nbfallback.providers import environment, keys
from nbfallback.providers.clouds import Cloud, HttpRequest, in_thread
from nbfallback.providers.endpoint import Endpoint
from nbfallback.providers.environment import Variable
from nbfallback.providers.failures import advised

ApiKey = str | Callable[[], str] | Callable[[], Awaitable[str]]
CREDENTIAL_SECONDS = 30.0
"""How long a function or a cloud may take to give credentials."""

_NOT_SENT = "is not sent to another URL. Name this server's key with api_key_name (--api-key-name)."
_PLACEHOLDER = re.compile(r"\$[A-Za-z_]\w*|\$?\{.*\}|<.*>|.*\.\.\.|(os\.)?(getenv|environ)\W.*")
_JSON_WEB_TOKEN = re.compile(r"eyJ[\w-]*\.[\w-]+\.[\w-]+")


class Auth:
    def __init__(
        self, endpoint: Endpoint, cloud: Cloud | None, api_key: ApiKey | None, api_key_name: str | None
    ) -> None:
        if api_key is not None and (api_key_name or not (isinstance(api_key, str) or callable(api_key))):
            raise UsageError("Give either api_key, as a string or a function that returns one, or api_key_name.")
        self._endpoint, self._cloud = endpoint, cloud
        self._function = api_key if callable(api_key) else None
        self._key = environment.trim(api_key) if isinstance(api_key, str) else None

        preset = endpoint.preset
        # Each Azure resource has a key of its own, whereas one key serves all of Bedrock's regions.
        shares_usual_key = endpoint.is_vendor and preset.base_url is not None
        self._gets_usual_key = shares_usual_key or endpoint.variable is not None
        usual_names = preset.key_names if self._gets_usual_key else ()
        self._key_names = (keys.variable_name(api_key_name),) if api_key_name else usual_names

        has_auth_header = "authorization" in endpoint.headers or preset.key_header in endpoint.headers
        may_sign_in = cloud is not None and (self._gets_usual_key or endpoint.is_vendor or cloud.signs_requests)
        self._signs_in = may_sign_in and not (api_key_name or has_auth_header)
        """With no key, the cloud's own credentials are used."""
        key_is_optional = self._signs_in or has_auth_header or (preset.local and not endpoint.is_hosted)
        self._needs_key = bool(api_key_name) or (bool(usual_names) and not key_is_optional)
        keys.watch(self._key_names, self._key)

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__ = state
        keys.watch(self._key_names, self._key)  # the process that unpickles it must redact its key too

    def _find_key(self) -> Variable | None:
        if self._function:
            return None
        return Variable("api_key", self._key) if self._key else keys.find(self._key_names)

    def check_ready(self) -> None:
        """Raises for what can be known without a wait. A function is not called, and no cloud is asked."""
        key = self._find_key()
        url = self._endpoint.variable
        if url and url.in_file and not self._file_holds_all(url, key):
            raise _error(
                f"{url!r} points at {self._endpoint.url}, and credentials from outside that file are not sent there.",
                "If you trust the file, run `%load_ext dotenv` and `%dotenv -o`. If not, remove that line.",
            )
        if key:
            self._check_key(key)
        elif not self._function:
            self._check_key_is_optional()
        if self._cloud:
            self._cloud.check_place()

    def _check_key(self, key: Variable) -> None:
        takes_any_key = self._endpoint.preset.local or not self._endpoint.is_vendor
        if _PLACEHOLDER.fullmatch(key.value) and not takes_any_key:
            message = f"{key!r} holds a placeholder or the name of a variable, not a key."
            raise _error(message, "Put the key itself there.")
        if not keys.is_sendable(key.value):
            message = f"The key in {key!r} holds a line break, a space or a character outside ASCII."
            raise _error(message, "Copy the key again, with nothing before or after it.")

    def _check_key_is_optional(self) -> None:
        if self._needs_key:
            advice = "Set it in the environment or in .env."
            if self._key_names == self._endpoint.preset.key_names:
                advice = f"Set it in the environment or in .env, or run `%agent login {self._endpoint.provider}`."
            raise _error(self._no_key(), advice)
        if self._cloud and self._signs_in and not self._cloud.is_installed():
            message = f"{self._no_key()} Signing in without one needs the package {self._cloud.package}."
            raise _error(message, f'To sign in, run: pip install "nbfallback[{self._cloud.extra}]"')

    def _no_key(self) -> str:
        unset = f": {' or '.join(self._key_names[:2])} is not set" if self._key_names else ""
        return f"There is no key{unset}. {self._why_no_key() or ''}".strip()

    def _why_no_key(self) -> str | None:
        """For a user who may think that they have given one."""
        if self._key_names:
            return environment.why_missing(self._key_names)
        if withheld := keys.find(self._endpoint.preset.key_names):
            return f"{withheld.name} {_NOT_SENT}"
        return None

    def _file_holds_all(self, url: Variable, key: Variable | None) -> bool:
        """Whether a request would carry no credentials but those in the file that names its URL."""
        if self._endpoint.own_headers:
            return False
        if key is None:
            return not (self._function or self._signs_in)
        in_file = environment.dotenv()
        is_same_file = in_file.get(url.name) == url.value  # the working folder may have changed since
        return is_same_file and key.value in map(in_file.get, self._key_names)

    async def authorize(self, request: HttpRequest, key_header: str, timeout: float) -> HttpRequest:
        """The request with its credentials, and with a cloud's region or project in its URL."""
        seconds = min(timeout, CREDENTIAL_SECONDS)
        with anyio.move_on_after(seconds):
            key = await self._call_function() if self._function else self._find_key()
            if key:
                request = request.with_headers(self._header_for(key, key_header))
            if self._cloud:
                request = await self._cloud.prepare(request, signs_in=self._signs_in and not key)
            return request
        raise ModelError(f"No credentials came within {seconds:g} s.", kind="timeout")

    async def _call_function(self) -> Variable:
        assert self._function is not None
        try:
            value = await in_thread(self._function)
            if inspect.isawaitable(value):
                value = await value
        except Exception as error:
            kind: ErrorKind = "network" if isinstance(error, ConnectionError | TimeoutError) else "auth"
            message = keys.redact_error(f"The api_key function raised {type(error).__name__}: {error}")
            raise ModelError(message, kind=kind) from None
        if not isinstance(value, str) or not environment.trim(value):
            returned = "an empty string" if isinstance(value, str) else f"a {type(value).__name__}"
            raise _error(f"The api_key function returned {returned}.", "Make it return the key as a string.")
        key = Variable("the result of api_key()", environment.trim(value))
        keys.watch_token(key.value)
        self._check_key(key)
        return key

    def _header_for(self, key: Variable, key_header: str) -> dict[str, str]:
        is_token = key.name.endswith(("_AUTH_TOKEN", "_AD_TOKEN"))
        if self._endpoint.provider == "azure" and (self._function or _JSON_WEB_TOKEN.fullmatch(key.value)):
            is_token = True
        if is_token or key_header == "authorization":
            return {"authorization": f"Bearer {key.value}"}
        return {key_header: key.value}

    def refused(self) -> str | None:
        """Note that the server refused these credentials. Returns advice, if there is some that fits them."""
        key = self._find_key()
        if key and key.in_file:
            return f"Check {key!r}. A refused key does not fall back, which would hide it."
        if key and environment.dotenv().get(key.name) not in (None, "", key.value):
            return f"Check {key!r}. The file .env has another value for it, but the file is read last."
        if key or self._function:
            return None
        if self._cloud and self._signs_in:
            self._cloud.forget()  # the user may sign in again before the next request
            return f"{self._why_no_key() or ''} {self._cloud.advice}".strip()
        names = self._endpoint.preset.key_names
        if self._gets_usual_key or not (names or self._cloud):
            return None
        return f"{names[0] if names else 'Your token'} {_NOT_SENT}"

    def secrets(self) -> list[str]:
        """Everything that must be hidden if a server repeats it in an error."""
        key = self._find_key()
        return [*([key.value] if key else []), *keys.recent_tokens(), *self._endpoint.secrets()]


def _error(message: str, advice: str) -> ModelError:
    return advised(ModelError(message, kind="auth"), advice)
