"""Signing in to AWS, Google Cloud and Azure, through each vendor's own auth package.

Those packages are extras. They are slow to import and they block, so they are used only in worker threads. What they
find is shared by all models in the process, and they refresh it themselves.
"""

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any, ClassVar, TypeVar

import anyio
from msgspec.structs import replace

from nbfallback.errors import ModelError
from nbfallback.messages import Value
from nbfallback.providers import environment, keys
from nbfallback.providers.failures import advised
from nbfallback.providers.presets import AWS_REGION, GOOGLE_LOCATION

T = TypeVar("T")


class HttpRequest(Value, frozen=True):
    url: str
    headers: Mapping[str, str]
    body: bytes

    def __repr__(self) -> str:
        return f"<POST {keys.public_url(self.url)}>"  # a verbose traceback must not show the headers

    def with_headers(self, headers: Mapping[str, str]) -> "HttpRequest":
        """Those that it already has stand."""
        return replace(self, headers={**headers, **self.headers})


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    # With the usual limiter, a token server that hangs would hold up the threads that tools and journals use.
    return await anyio.to_thread.run_sync(
        function, *arguments, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
    )


class Cloud(ABC):
    extra: ClassVar[str]
    package: ClassVar[str]
    prefixes: ClassVar[tuple[str, ...]]
    """How the names of the variables that the package reads begin."""
    advice: ClassVar[str]
    not_from_file: ClassVar[tuple[str, ...]] = ()
    """These can tell the package to post a secret to any host, so a file from someone else must not set them."""
    signs_requests: ClassVar[bool] = False
    """A signature is good for one request to one host, so unlike a token it may go to any base URL."""

    _lock: ClassVar[threading.Lock]
    _loaded: ClassVar[dict[object, Any]]

    def __init_subclass__(cls) -> None:
        cls._lock, cls._loaded = threading.Lock(), {}

    @abstractmethod
    def _load(self) -> Any:
        """The package's object that holds credentials."""

    @abstractmethod
    def _prepare(self, request: HttpRequest, signs_in: bool) -> HttpRequest: ...

    def check_place(self) -> None:
        """Raises if a variable names a region or a project that can't be one."""
        return

    def is_installed(self) -> bool:
        try:
            return find_spec(self.package) is not None
        except ImportError:  # its parent package is missing too
            return False

    async def prepare(self, request: HttpRequest, *, signs_in: bool) -> HttpRequest:
        """The request with its URL filled in and, if `signs_in`, with the cloud's credentials."""
        outcome = await in_thread(self._prepare_or_fail, request, signs_in)
        if isinstance(outcome, ModelError):
            raise outcome
        return outcome

    def _prepare_or_fail(self, request: HttpRequest, signs_in: bool) -> HttpRequest | ModelError:
        try:
            # The rows of a batch wait for one token, and don't each fetch their own.
            with self._lock if signs_in else nullcontext():
                return self._prepare(request, signs_in)
        except ModelError as error:
            return error
        except Exception as error:
            self.forget()
            message = keys.redact_error(f"Signing in failed: {error}")
            if unread := [name for name in self.not_from_file if name in environment.dotenv().keys() - os.environ]:
                message = f"{unread[0]} is in .env, but it is read only from the environment. {message}"
            return ModelError(message, kind="network" if _is_outage(error) else "auth")

    def _session(self) -> Any:
        """What `_load` gave, unless the user has since changed a variable that it depends on."""
        variables = {**environment.dotenv(), **os.environ}
        settings = os.getpid(), frozenset(item for item in variables.items() if item[0].startswith(self.prefixes))
        session = self._loaded.get(settings)
        if session is None:
            self.forget()
            session = self._loaded[settings] = self._load()
        return session

    def forget(self) -> None:
        self._loaded.clear()


def _is_outage(error: BaseException | None) -> bool:
    """Whether the token server was down or out of reach, which another model may get round."""
    while error is not None:
        if isinstance(error, ConnectionError | TimeoutError) or getattr(error, "retryable", False):
            return True
        if type(error).__name__ in ("gaierror", "ServiceRequestError", "ServiceResponseError"):
            return True
        error = error.__cause__ or error.__context__
    return False


def _setting(given: str | None, names: tuple[str, ...], pattern: str, example: str) -> str | None:
    """A region or a project. It becomes part of a URL, so one that could change the host is refused."""
    found = environment.find(names)
    if given or not found:
        return given
    if not re.fullmatch(pattern, found.value):
        raise _unplaced(f"{found!r} is not a name such as {example}.", "Correct that variable.")
    return found.value


def _unplaced(message: str, advice: str) -> ModelError:
    return advised(ModelError(message, kind="not_found"), advice)


def _bearer(token: str) -> dict[str, str]:
    keys.watch_token(token)
    return {"authorization": f"Bearer {token}"}


class Aws(Cloud):
    extra, package, prefixes = "bedrock", "botocore", ("AWS_",)
    advice = "Check your AWS credentials and their access to this model. You may need `aws sso login`."
    signs_requests = True
    _KEY_NAMES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

    def __init__(self, region: str | None) -> None:
        self._region = region

    def _stated_region(self) -> str | None:
        return _setting(self._region, ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_REGION_NAME"), AWS_REGION, "us-east-1")

    def check_place(self) -> None:
        self._stated_region()

    def _load(self) -> Any:
        from botocore.session import Session

        # Once it is told a profile, botocore ignores keys in the environment. So only the file's is passed on.
        profile = environment.find(["AWS_PROFILE"])
        session = Session(profile=profile.value if profile and profile.in_file else None)
        # The three keys belong together, so all come from the environment or all from the file.
        names_an_account = os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_PROFILE")
        source = os.environ if names_an_account else environment.dotenv()
        key_id, secret, token = (environment.unquoted(source.get(name, "")) for name in self._KEY_NAMES)
        if key_id and secret:
            session.set_credentials(key_id, secret, token or None)
        return session

    def _find_region(self) -> str:
        region = self._stated_region()
        if region is None and self.is_installed():
            region = self._session().get_config_variable("region")
        if not region:
            raise _unplaced("No AWS region is set.", "Set AWS_REGION, or name one as in bedrock/us-east-1/MODEL.")
        return region

    def _prepare(self, request: HttpRequest, signs_in: bool) -> HttpRequest:
        if "{region}" in request.url:
            request = replace(request, url=request.url.replace("{region}", self._find_region()))
        if not signs_in:
            return request
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        region = self._find_region()
        found = self._session().get_credentials()
        if found is None:
            raise LookupError("no AWS credentials were found.")
        credentials = found.get_frozen_credentials()
        keys.watch_token(credentials.secret_key)
        keys.watch_token(credentials.token)
        signed = AWSRequest("POST", request.url, dict(request.headers), request.body)
        SigV4Auth(credentials, "bedrock", region).add_auth(signed)
        return replace(request, headers={name.lower(): value for name, value in signed.headers.items()})


class GoogleCloud(Cloud):
    extra, package, prefixes = "vertex", "google.auth", ("GOOGLE_", "CLOUDSDK_")
    advice = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS. Check the project."
    not_from_file = ("GOOGLE_APPLICATION_CREDENTIALS",)

    def __init__(self, location: str | None) -> None:
        self._location = location

    def _place(self) -> tuple[str | None, str]:
        """The project, if a variable names one, and the location."""
        projects = ("GOOGLE_CLOUD_PROJECT", "VERTEXAI_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
        locations = ("GOOGLE_CLOUD_LOCATION", "VERTEXAI_LOCATION", "CLOUD_ML_REGION")
        project = _setting(None, projects, r"\w[\w.:-]*", "my-project")
        return project, _setting(self._location, locations, GOOGLE_LOCATION, "us-central1") or "global"

    def check_place(self) -> None:
        self._place()

    def _load(self) -> Any:
        import google.auth

        return google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])

    def _prepare(self, request: HttpRequest, signs_in: bool) -> HttpRequest:
        project, location = self._place()
        if signs_in:
            from google.auth.transport.requests import Request

            credentials, own_project = self._session()
            project = project or own_project or credentials.quota_project_id
            if not credentials.valid:
                credentials.refresh(Request())
            billed = {"x-goog-user-project": credentials.quota_project_id} if credentials.quota_project_id else {}
            request = request.with_headers(_bearer(credentials.token) | billed)
        if "{project}" in request.url and not project:
            raise _unplaced("No Google Cloud project is set.", "Set GOOGLE_CLOUD_PROJECT.")
        shared_hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
        host = f"{shared_hosts.get(location, f'{location}-aiplatform')}.googleapis.com"
        url = request.url.replace("{host}", host).replace("{location}", location).replace("{project}", project or "")
        return replace(request, url=url)


class Azure(Cloud):
    extra, package, prefixes = "azure", "azure.identity", ("AZURE_", "IDENTITY_", "MSI_")
    advice = "Set AZURE_OPENAI_API_KEY, or run `az login` as someone who has a role on this resource."
    not_from_file = ("AZURE_CLIENT_SECRET",)
    _SCOPE = "https://cognitiveservices.azure.com/.default"

    def _load(self) -> Any:
        from azure.identity import DefaultAzureCredential, get_bearer_token_provider

        return get_bearer_token_provider(DefaultAzureCredential(), self._SCOPE)

    def _prepare(self, request: HttpRequest, signs_in: bool) -> HttpRequest:
        return request.with_headers(_bearer(self._session()())) if signs_in else request
