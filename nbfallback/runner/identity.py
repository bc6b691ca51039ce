"""Which run a request is.

An unnamed run's id is a digest of what the model would receive, so the same cell finds its run and an edit
makes another. Keys, timeouts, limits, tool source and library versions stay out of it.
"""

import time
from typing import Any

from nbfallback.errors import RunMismatchError, UsageError, require_number
from nbfallback.messages import Message
from nbfallback.providers import keys
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import State
from nbfallback.store.records import PROMPT_PREVIEW, Header, RequestEntry, digest, prompt_key
from nbfallback.store.store import Store
from nbfallback.text import clip

LONGEST_NAME = 200


def propose(
    store: Store,
    config: AgentConfig,
    prompt: Message,
    *,
    name: str | None = None,
    sample: int = 1,
    parent: State | None = None,
    batch: str | None = None,
    batch_name: str = "",
    duplicate: int | str = 0,
) -> RunRecorder:
    """The run that this request would be if it is new. `duplicate` makes equal requests separate runs."""
    require_number("sample", sample, 1, whole=True)
    if name is None:
        require_effects(config)
    else:
        require_name("run", name)
    _require_no_secret("prompt", f"{config.system} {prompt.text}")
    if config.history:
        _require_no_secret("history", " ".join(message.text for message in config.history))
    request = RequestEntry(
        prompt,
        **config.request_fields,
        sample=int(sample),
        parent_digest=digest(parent.answer_id, parent.steps[parent.answered - 1].messages()) if parent else None,
        parent_seq=len(parent.records) if parent else 0,
    )
    run_id = name or unnamed_id(config.digest, prompt, request.sample, duplicate, request.parent_digest)
    header = Header(
        run_id=run_id,
        line=run_id,
        created_at=time.time(),
        prompt=prompt.text[:PROMPT_PREVIEW],
        named=int(name is not None),
        sample=request.sample,
        parent=parent.header.run_id if parent else None,
        batch=batch,
        batch_name=batch_name,
        prompt_key=prompt_key(request, parent.header.prompt_key if parent else ""),
    )
    return RunRecorder.new(store, header, request)


def require_name(kind: str, name: Any) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise UsageError(f"A {kind}'s name is 1 to {LONGEST_NAME} printable characters, not {clip(repr(name), 60)}.")


def _require_no_secret(what: str, text: str) -> None:
    for name, secret in keys.known_secrets():
        if secret in text:
            raise UsageError(
                f"The {what} holds an API key or another secret, the value of {name}. "
                "It would be sent and kept in the journal, so take it out."
            )


def unnamed_id(
    config_digest: str, prompt: Message, sample: int, duplicate: int | str, parent_digest: str | None = None
) -> str:
    return digest(config_digest, prompt.parts, parent_digest, sample, duplicate)


def require_effects(config: AgentConfig) -> None:
    if config.undeclared:
        name = config.undeclared[0]
        raise UsageError(
            f'Say what {name} does: put @tool(effect="read") above it, or "idempotent" or "write" if it has effects.\n'
            f"In a cell, the short form is --tools {name}:read"
        )


def _fields(request: RequestEntry) -> dict[str, Any]:
    return {
        "prompt": request.prompt.parts[0],
        "attachments": request.prompt.parts[1:],
        "system prompt": request.system,
        "history": request.history,
        "tools": request.tools,
        "output schema": request.output,
        "parent": request.parent_digest,
        "sample": request.sample,
    }


def _settings(request: RequestEntry, label: str | None) -> str | None:
    return next((candidate.settings for candidate in request.candidates if candidate.label == label), None)


def require_same(recorded: State, asked: RequestEntry) -> None:
    """A named run's candidates and endpoints may change; what its winner is sent may not."""
    then, now = _fields(recorded.request), _fields(asked)
    changed = [name for name in then if digest(then[name]) != digest(now[name])]
    settings_then, settings_now = (_settings(request, recorded.pinned) for request in (recorded.request, asked))
    if settings_then and settings_now and settings_then != settings_now:
        changed.append("settings")
    if not recorded.header.named and recorded.request.candidates != asked.candidates:
        changed.append("candidates")
    if changed:
        raise RunMismatchError(
            f"Run {recorded.header.run_id!r} was made for another request; what differs: {', '.join(changed)}. "
            "Use a new name, leave the name out, or undo the change."
        )
