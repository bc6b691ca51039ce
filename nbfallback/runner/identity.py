"""Which run a request is.

An unnamed run's id is a digest of what the model would receive, so the same cell finds its run and an edit
makes another. Keys, timeouts, limits, tool source and library versions stay out of it.
"""

import time
from collections.abc import Iterable
from typing import Any

from nbfallback.errors import RunMismatchError, UsageError, require_number
from nbfallback.messages import LONGEST_PROMPT, Message, Text
from nbfallback.providers import keys
from nbfallback.runner.attachments import attachments
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import State
from nbfallback.store.records import Header, PinEntry, RequestEntry, digest
from nbfallback.store.store import Store
from nbfallback.text import well_formed

LONGEST_NAME = 200
PROMPT_PREVIEW = 300


def prompt_message(prompt: str, attach: Iterable[Any] = ()) -> Message:
    if not isinstance(prompt, str):
        raise UsageError(f"A prompt is a string, not a {type(prompt).__name__}.")
    if not prompt or prompt.isspace():
        raise UsageError("The prompt is empty. Write what the model should do.")
    if len(prompt) > LONGEST_PROMPT:
        raise UsageError(f"The prompt has {len(prompt):,} characters; the limit is {LONGEST_PROMPT:,}. Send less.")
    sources = attach if isinstance(attach, list | tuple) else [attach]
    return Message("user", (Text(well_formed(prompt)), *attachments(sources)))


def propose(
    store: Store,
    config: AgentConfig,
    prompt: Message,
    *,
    name: str | None = None,
    sample: int = 1,
    parent: State | None = None,
    batch: str | None = None,
    duplicate: int = 0,
) -> RunRecorder:
    """The run that this request would be if it is new. `duplicate` tells equal rows of a batch apart."""
    require_number("sample", sample, 1, whole=True)
    if name is None:
        require_effects(config)
    elif not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise UsageError(f"A run's name is 1 to {LONGEST_NAME} printable characters, not {name!r:.60}.")
    if parent and not parent.answered:
        raise UsageError(f"Run {parent.header.run_id!r} has no reply to follow up yet. Let it finish first.")
    said = f"{config.system} {prompt.text}"
    if keys.redact_known(said) != said:
        raise UsageError("The prompt holds an API key, which would be sent and kept in the journal. Take it out.")
    request = RequestEntry(
        prompt,
        **config.request_fields,
        sample=int(sample),
        parent_digest=digest(parent.header.run_id, parent.steps[parent.answered - 1].messages()) if parent else None,
        parent_seq=len(parent.records) if parent else 0,
    )
    run_id = name or unnamed_id(config, prompt, request.sample, duplicate, request.parent_digest)
    header = Header(
        run_id=run_id,
        line=run_id,
        created_at=time.time(),
        prompt=prompt.text[:PROMPT_PREVIEW],
        named=int(name is not None),
        sample=request.sample,
        parent=parent.header.run_id if parent else None,
        batch=batch,
    )
    recorder = RunRecorder.new(store, header, request)
    if parent and parent.pin and [info.label for info in parent.request.candidates] == list(config.chain.labels):
        recorder.add(PinEntry(parent.pin.model, "inherited"))
    return recorder


def unnamed_id(
    config: AgentConfig, prompt: Message, sample: int, duplicate: int, parent_digest: str | None = None
) -> str:
    return digest(config.digest, prompt.parts, parent_digest, sample, duplicate)


def require_effects(config: AgentConfig) -> None:
    for name in config.undeclared:
        raise UsageError(
            f'Say what {name} does: put @tool(effect="read") above it, or "idempotent" or "write" if it has effects.\n'
            f"In a cell, the short form is --tools {name}:read"
        )


def _fields(request: RequestEntry) -> dict[str, Any]:
    return {
        "prompt": request.prompt.parts[0],
        "attachments": request.prompt.parts[1:],
        "system prompt": request.system,
        "tools": request.tools,
        "output schema": request.output,
        "parent": request.parent_digest,
        "sample": request.sample,
    }


def require_same(recorded: State, asked: RequestEntry) -> None:
    """A named run's candidates and endpoints may change; what its winner is sent may not."""
    then, now = _fields(recorded.request), _fields(asked)
    changed = [name for name in then if digest(then[name]) != digest(now[name])]
    settings = [{c.settings for c in r.candidates if c.label == recorded.pinned} for r in (recorded.request, asked)]
    if all(settings) and settings[0] != settings[1]:
        changed.append("settings")
    if not recorded.header.named and recorded.request.candidates != asked.candidates:
        changed.append("candidates")
    if changed:
        raise RunMismatchError(
            f"Run {recorded.header.run_id!r} was made for another request; what differs: {', '.join(changed)}. "
            "Use a new name, leave the name out, or undo the change."
        )
