"""Says what kind of failure a provider reported, and how long it asked us to wait.

The HTTP status decides whether another model is worth trying. An error code in the body only refines that, except
for spent quota, which some providers report as a 400, and Groq's rate limit, which is a 413. The message is read
where neither says enough. A limit for the whole day is `quota`, since nobody waits that out.

Gateways answer 403 both to a bad key and to one request's content. A batch stops at the first but not at the
second, so the body is read to tell them apart.
"""

import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from nbfallback.errors import ErrorKind, ModelError
from nbfallback.messages import Json

MAX_ERROR_BODY = 64 * 1024

_STATUS_KINDS: dict[int, ErrorKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "not_found",
    408: "timeout",
    409: "server",
    425: "server",
    429: "rate_limit",
    503: "overloaded",
    504: "timeout",
    529: "overloaded",
}
_KINDS_OF_AWS_ERRORS: dict[str, ErrorKind] = {
    "ModelErrorException": "server",
    "ModelStreamErrorException": "server",
    "ServiceQuotaExceededException": "rate_limit",
}
"""Outages to which Bedrock gives the status of a bad request."""
_TEMPORARY = {"rate_limit", "overloaded", "server", "timeout"}

# Specific kinds come first: `invalid_request_error` accompanies most of the others.
_KINDS_BY_CODE: dict[ErrorKind, str] = {
    "quota": r"insufficient_(quota|balance)|credit_balance_exhausted|billing_\w+|\w+_(spend|usage)_limit_\w+"
    r"|\w*perday[\w-]*",
    "context_overflow": r"context_length_exceeded|exceed_context_size_error|\w+_prompt_too_long",
    "filtered": r"content_filter|content_policy_violation|responsibleaipolicyviolation|moderation",
    "auth": r"invalid_api_key|api_key_(invalid|expired)|(authentication|permission)_error|unauthenticated"
    r"|permission_denied",
    "not_found": r"(model_)?not_found(_error)?|deploymentnotfound|invalid_model|model_decommissioned",
    "rate_limit": r"rate_?limit\w*|slow_down|resource_exhausted|too_many_requests|\w*perminute[\w-]*",
    "overloaded": r"\w*overloaded\w*|\w*unavailable\w*|\w*capacity_exceeded",
    "timeout": r"timeout(_error)?|deadline_exceeded",
    "server": r"(internal_)?server_error|api_error|internal(_error)?",
    "bad_request": r"invalid_\w+|bad_?request\w*|request_too_large|failed_precondition",
}
_KINDS_BY_MESSAGE: dict[ErrorKind, str] = {
    "quota": r"credit balance|api usage limits|prepayment credits",
    "context_overflow": r"(prompt|input) (is )?too long|maximum context length|input token count.{0,40}exceeds"
    r"|reduce the length|exceeds? (the )?(available )?context (window|size|limit|length)",
}
"""Failures for which some providers have no code of their own."""
_LAST_RESORT: dict[ErrorKind, str] = {
    "auth": r"(invalid|incorrect) (x-)?api.key|unauthorized",
    "rate_limit": r"rate.limit|too many requests",
    "overloaded": r"overloaded",
}
"""For an error that has neither a status nor a code."""
_CONTENT_REFUSED = (
    r"requires moderation|(input|prompt|content) (was|has been) flagged|prompt injection"
    r"|content violates|failed content safety|content management policy|violated .{0,30}(guardrail|safety) policy"
    r"|(request|input|prompt|content) (was )?(blocked|rejected) by .{0,40}(filter|moderation|guardrail|firewall|waf)"
    r"|submitting a certain word or phrase"  # Cloudflare's firewall page
)
_ACCOUNT_REFUSED = r"(key|account|access|organization) (is|was|has been) (suspended|disabled|terminated|revoked|banned)"
_LIMIT_PERIOD = (
    r"\b(?:(?P<long>per[ -]?(?:day|week|month)|daily|weekly|monthly|[rt]pd|per 86400 ?s)"
    r"|per[ -]?(?:sec|second|min|minute|hour)|hourly|[rt]p[smh])\b"
)
_WAIT_IN_MESSAGE = r"\b(?:(?:try again|retry|resets?) (?:in|after)|wait) ((?:[\d.]{1,18} ?[a-z]{1,12},? ?){1,4})"
_SECONDS_IN = {r"ms|milliseconds?": 0.001, r"s|secs?|seconds?": 1, r"m|mins?|minutes?": 60, r"h|hours?": 3600}
_STATUS_IN_MESSAGE = r"(?:^|\b(?:status|code|error|http)\W{1,3})([45]\d\d)(?![\w,.]?\d)\b"


def kind_of_status(status: int) -> ErrorKind:
    return _STATUS_KINDS.get(status, "server" if status >= 500 else "bad_request")


def failure_of_reply(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    """The error for an HTTP status other than success, whatever the body holds."""
    if 300 <= status < 400:
        message = "The server redirects. That is not followed, as it would pass the key on. Use the final URL."
        return ModelError(message, kind="not_found", http_status=status)
    failure = _failure(body, status, _wait_in_headers(headers))
    if kind := _KINDS_OF_AWS_ERRORS.get(headers.get("x-amzn-errortype", "").partition(":")[0]):
        return ModelError(failure.message, kind=kind, http_status=status, retry_after=failure.retry_after)
    return failure


def failure_in_stream(body: bytes) -> ModelError:
    """The error for a failure that is reported inside an HTTP 200."""
    return _failure(body, status=None, wait=None)


def advised(error: ModelError, advice: str) -> ModelError:
    """The error, with this in place of the usual advice for its kind."""
    error.advice = advice
    return error


def plain_text(body: bytes) -> str:
    """The words of a body that is not JSON, such as a proxy's HTML page."""
    text = body[:MAX_ERROR_BODY].decode(errors="replace")
    title = re.search(r"<title>([^<]+)</title>", text, re.IGNORECASE)
    return title[1] if title else re.sub(r"<[^<>]*>", " ", text)


def _failure(body: bytes, status: int | None, wait: float | None) -> ModelError:
    error = _error_object(body)
    message, coded = _message(error), _kind_of_codes(error)
    status = status or _embedded_status(error)
    if status is None and coded is None:
        mentioned = re.search(_STATUS_IN_MESSAGE, message, re.IGNORECASE)
        status = int(mentioned[1]) if mentioned else None
    if wait is None:
        delays = [detail["retryDelay"] for detail in _details(error) if "retryDelay" in detail]
        wait = _seconds(delays[0]) if delays else None
    kind = _kind_with_status(status, coded, message) if status else _kind_without_status(coded, message)
    if status == 402 and wait is not None:  # OpenRouter's way to say that waiting will help
        kind = "rate_limit"
    if kind == "rate_limit" and _limit_lasts_a_day(message):
        kind = "quota"
    may_be_about_content = kind == "auth" or (kind == "server" and status is None)
    if may_be_about_content and (coded == "filtered" or _says_content_was_refused(message, body)):
        kind = "filtered"
    if wait is None:
        wait = _wait_in_message(message)
    return ModelError(message, kind=kind, http_status=status, retry_after=wait)


def _limit_lasts_a_day(message: str) -> bool:
    """The first period that is named is the one that ran out. Any later one is an offer, or a list of the limits."""
    period = re.search(_LIMIT_PERIOD, message.replace("_", " "), re.IGNORECASE)
    return period is not None and period["long"] is not None


def _says_content_was_refused(message: str, body: bytes) -> bool:
    is_page = body.lstrip().startswith(b"<")  # a page's message is only its title
    text = (body[:MAX_ERROR_BODY].decode(errors="replace") if is_page else message).lower()
    return bool(re.search(_CONTENT_REFUSED, text)) and not re.search(_ACCOUNT_REFUSED, text)


def _kind_with_status(status: int, coded: ErrorKind | None, message: str) -> ErrorKind:
    usual = kind_of_status(status)
    if status in (401, 402):
        return usual
    described = _search(_KINDS_BY_MESSAGE, message)
    if coded == "quota" or (described == "quota" and usual in ("bad_request", "rate_limit")):
        return "quota"
    if status == 413 and coded == "rate_limit":
        return coded
    if usual in _TEMPORARY:
        return "overloaded" if coded == "overloaded" else usual
    if coded and coded != "bad_request" and coded not in _TEMPORARY:
        return coded
    return described if described and usual == "bad_request" else usual


def _kind_without_status(coded: ErrorKind | None, message: str) -> ErrorKind:
    kind = coded or _search(_LAST_RESORT, message)
    described = _search(_KINDS_BY_MESSAGE, message)
    if kind == "rate_limit" and described == "quota":
        return "quota"
    if described and kind in (None, "bad_request"):
        return described
    return kind or "server"


def _search(patterns: dict[ErrorKind, str], text: str) -> ErrorKind | None:
    return next((kind for kind, words in patterns.items() if re.search(words, text, re.IGNORECASE)), None)


def _error_object(body: bytes) -> Json:
    """The innermost object that describes the error, in any provider's envelope."""
    try:
        found = json.loads(body.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {"message": plain_text(body)}
    if isinstance(found, list) and found:
        found = found[0]
    for key in ("response", "error"):
        if isinstance(found, dict) and isinstance(found.get(key), dict):
            found = found[key]
    return found if isinstance(found, dict) else {"message": found}


def _message(error: Json) -> str:
    own = next((error[key] for key in ("message", "Message", "error", "detail") if error.get(key)), None)
    upstream = _as_dict(error.get("metadata")).get("raw")  # OpenRouter's own message says next to nothing
    parts = [part if isinstance(part, str) else json.dumps(part) for part in (own, upstream) if part]
    return ": ".join(parts).strip()[:MAX_ERROR_BODY] or "It gave no reason."


def _embedded_status(error: Json) -> int | None:
    values = (str(error.get(key)) for key in ("status_code", "code", "status"))
    return next((int(value) for value in values if re.fullmatch("[45][0-9][0-9]", value)), None)


def _kind_of_codes(error: Json) -> ErrorKind | None:
    codes = [code.lower() for code in _codes(error) if isinstance(code, str) and len(code) < 200]
    for kind, pattern in _KINDS_BY_CODE.items():
        if any(re.fullmatch(pattern, code) for code in codes):
            return kind
    return None


def _codes(error: Json) -> Iterator[Any]:
    """The value of every field in which some provider puts an error code."""
    yield from (error.get(key) for key in ("code", "type", "status"))
    yield _as_dict(error.get("innererror")).get("code")
    metadata = _as_dict(error.get("metadata"))  # OpenRouter's
    if "flagged_input" in metadata or metadata.get("error_type") == "content_policy_violation":
        yield "moderation"
    for detail in _details(error):
        yield from (detail.get("reason"), detail.get("error_code"))
        if isinstance(detail.get("violations"), list):
            yield from (_as_dict(violation).get("quotaId") for violation in detail["violations"])


def _details(error: Json) -> list[Json]:
    details = error.get("details")
    return [_as_dict(detail) for detail in (details if isinstance(details, list) else [details])]


def _as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _wait_in_headers(headers: Mapping[str, str]) -> float | None:
    # Azure has sent `retry-after-ms: 0` beside `retry-after: 1`.
    if milliseconds := _seconds(headers.get("retry-after-ms")):
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    seconds = _seconds(value)
    if seconds is not None or not value:
        return seconds
    from email.utils import mktime_tz, parsedate_tz  # late: it is slow to import, and dates are rare

    try:
        date = parsedate_tz(value)
        return max(mktime_tz(date) - time.time(), 0) if date else None
    except (ValueError, OverflowError):
        return None


def _wait_in_message(message: str) -> float | None:
    """The seconds in words such as "try again in 6m54.7s" or "retry after 20 seconds"."""
    hint = re.search(_WAIT_IN_MESSAGE, message.lower())
    waits = [
        float(amount) * seconds
        for amount, unit in re.findall(r"(\d+(?:\.\d+)?) ?([a-z]+)", hint[1] if hint else "")
        for spellings, seconds in _SECONDS_IN.items()
        if re.fullmatch(spellings, unit)
    ]
    return sum(waits) if waits else None


def _seconds(value: object) -> float | None:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)s?", str(value))
    return float(match[1]) if match else None
