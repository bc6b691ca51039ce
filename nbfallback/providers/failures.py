"""Says what kind of failure a provider reported, and how long it asked us to wait.

The status decides whether another model is worth trying. A structured code only refines that, with one
exception: spent quota, which some providers report as a 400. Prose is read where there is nothing else.
"""

import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from nbfallback.errors import ErrorKind, ModelError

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
_PASSING = {"rate_limit", "overloaded", "server", "timeout"}

# Specific kinds come first: `invalid_request_error` accompanies most of the others.
_CODES: dict[ErrorKind, str] = {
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
_UNCODED: dict[ErrorKind, str] = {
    "quota": r"credit balance|api usage limits|prepayment credits",
    "context_overflow": r"prompt (is )?too long|maximum context length|input token count.{0,40}exceeds"
    r"|reduce the length|exceeds? (the )?(available )?context (window|size|limit)",
}
"""Failures for which some providers have no code of their own."""
_PROSE: dict[ErrorKind, str] = {
    "auth": r"(invalid|incorrect) (x-)?api.key|unauthorized",
    "rate_limit": r"rate.limit|too many requests",
    "overloaded": r"overloaded",
}
_STATUS_IN_PROSE = r"(?:^|\b(?:status|code|error|http)\W{1,3})([45]\d\d)(?![\w,.]?\d)\b"


def kind_of_status(status: int) -> ErrorKind:
    return _STATUS_KINDS.get(status, "server" if status >= 500 else "bad_request")


def failure_of_reply(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    """The error for an HTTP status other than success, whatever the body holds."""
    if 300 <= status < 400:
        message = "The server redirects. That is not followed, as it would pass the key on. Use the final URL."
        return ModelError(message, kind="not_found", http_status=status)
    return _failure(body, status, _wait_in_headers(headers))


def failure_in_stream(body: bytes) -> ModelError:
    """The error for a failure that is reported inside an HTTP 200."""
    return _failure(body, None, None)


def plain_text(body: bytes) -> str:
    """The words of a body that is not JSON, such as a proxy's HTML page."""
    text = body[:65536].decode(errors="replace")
    title = re.search(r"<title>([^<]+)</title>", text, re.IGNORECASE)
    return title[1] if title else re.sub(r"<[^<>]*>", " ", text)


def _failure(body: bytes, status: int | None, wait: float | None) -> ModelError:
    error = _error_object(body)
    message = _message(error)
    status = status or _embedded_status(error)
    coded = _kind_of_codes(error)
    if status is None and coded is None and (match := re.search(_STATUS_IN_PROSE, message, re.IGNORECASE)):
        status = int(match[1])
    if wait is None:
        wait = _seconds(next((d["retryDelay"] for d in _details(error) if "retryDelay" in d), None))
    kind = "rate_limit" if status == 402 and wait is not None else _kind(status, coded, message)
    return ModelError(message, kind=kind, http_status=status, retry_after=wait)


def _kind(status: int | None, coded: ErrorKind | None, message: str) -> ErrorKind:
    usual = kind_of_status(status) if status else coded or _search(_PROSE, message) or "server"
    if status in (401, 402) or (status is None and coded not in (None, "bad_request", "rate_limit")):
        return usual
    uncoded = _search(_UNCODED, message)
    if coded == "quota" or (uncoded == "quota" and usual in ("bad_request", "rate_limit")):
        return "quota"
    if usual in _PASSING and (status or coded):
        return "overloaded" if coded == "overloaded" else usual
    if coded and coded not in (*_PASSING, "bad_request"):
        return coded
    return uncoded if uncoded and usual in ("bad_request", "server") else usual


def _search(patterns: dict[ErrorKind, str], text: str) -> ErrorKind | None:
    return next((kind for kind, words in patterns.items() if re.search(words, text, re.IGNORECASE)), None)


def _error_object(body: bytes) -> dict[str, Any]:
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


def _message(error: dict[str, Any]) -> str:
    said = next((error[key] for key in ("message", "error", "detail") if error.get(key)), None)
    upstream = _object(error.get("metadata")).get("raw")  # OpenRouter's own message says next to nothing
    parts = [part if isinstance(part, str) else json.dumps(part) for part in (said, upstream) if part]
    return ": ".join(parts).strip()[:65536] or "It gave no reason."


def _embedded_status(error: dict[str, Any]) -> int | None:
    values = (str(error.get(key)) for key in ("status_code", "code", "status"))
    return next((int(value) for value in values if re.fullmatch("[45][0-9][0-9]", value)), None)


def _kind_of_codes(error: dict[str, Any]) -> ErrorKind | None:
    codes = [code.lower() for code in _codes(error) if isinstance(code, str) and len(code) < 200]
    return next((kind for kind, name in _CODES.items() if any(re.fullmatch(name, c) for c in codes)), None)


def _codes(error: dict[str, Any]) -> Iterator[Any]:
    yield from (error.get(key) for key in ("code", "type", "status"))
    yield _object(error.get("innererror")).get("code")
    if "flagged_input" in _object(error.get("metadata")):
        yield "moderation"
    for detail in _details(error):
        yield from (detail.get("reason"), detail.get("error_code"))
        if isinstance(violations := detail.get("violations"), list):
            yield from (_object(violation).get("quotaId") for violation in violations)


def _details(error: dict[str, Any]) -> list[dict[str, Any]]:
    details = error.get("details")
    return [_object(detail) for detail in (details if isinstance(details, list) else [details])]


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _wait_in_headers(headers: Mapping[str, str]) -> float | None:
    # Azure has sent `retry-after-ms: 0` beside `retry-after: 1`.
    if milliseconds := _seconds(headers.get("retry-after-ms")):
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (seconds := _seconds(value)) is not None or not value:
        return seconds
    from email.utils import mktime_tz, parsedate_tz

    try:
        return max(mktime_tz(date) - time.time(), 0) if (date := parsedate_tz(value)) else None
    except (ValueError, OverflowError):
        return None


def _seconds(value: object) -> float | None:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)s?", str(value))
    return float(match[1]) if match else None
