"""Says what kind of failure a provider reported, and how long it asked us to wait."""

from nbfallback.errors import ErrorKind

_STATUS_KINDS: dict[int, ErrorKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "not_found",
    408: "timeout",
    409: "server",
    425: "server",
    429: "rate_limit",
    498: "overloaded",  # Groq's flex tier is full
    503: "overloaded",
    504: "timeout",
    529: "overloaded",
}


def kind_of_status(status: int) -> ErrorKind:
    return _STATUS_KINDS.get(status, "server" if status >= 500 else "bad_request")
