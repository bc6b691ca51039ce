"""What a live process brings to a run. None of it ever comes out of a journal."""

import inspect
import os
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import anyio

from nbfallback.errors import UsageError, require_number
from nbfallback.events import Event
from nbfallback.fallback.chain import Chain
from nbfallback.messages import Attempt
from nbfallback.output import Output
from nbfallback.providers.model import identity_of
from nbfallback.store.records import CandidateInfo, digest
from nbfallback.tools.functions import Toolbox

OnRepeat = Literal["ask", "approve", "reuse"]


@dataclass(frozen=True)
class Limits:
    retries: int = 2
    max_steps: int = 50
    max_cost: float | None = None
    claim_ttl: float = 30
    replay_only: bool = False

    def __post_init__(self) -> None:
        require_number("retries", self.retries, 0, whole=True)
        require_number("max_steps", self.max_steps, 1, whole=True)
        require_number("claim_ttl", self.claim_ttl, 0.01)
        if self.max_cost is not None:
            require_number("max_cost", self.max_cost, 0)

    @property
    def forbids_live_work(self) -> bool:
        return self.replay_only or os.environ.get("NBFALLBACK_REPLAY_ONLY", "").lower() not in (
            "",
            "0",
            "false",
            "no",
        )


@dataclass(frozen=True)
class AgentConfig:
    chain: Chain
    tools: Toolbox = field(default_factory=dict)
    undeclared: tuple[str, ...] = ()
    """The tools that were given as plain functions."""
    system: str | None = None
    output: Output | None = None
    limits: Limits = field(default_factory=Limits)

    def latest(self) -> "AgentConfig":
        """For a config that was kept from earlier: with any tool that has since been defined anew."""
        tools = {name: each.latest() for name, each in self.tools.items()}
        return self if tools == self.tools else replace(self, tools=tools)

    @cached_property
    def request_fields(self) -> dict[str, Any]:
        """Its share of a run's request record."""
        return {
            "candidates": self.candidates,
            "system": self.system,
            "tools": tuple(self.tools[name].spec for name in sorted(self.tools)),
            "output": self.output.spec if self.output else None,
        }

    @cached_property
    def digest(self) -> str:
        """Its share of an unnamed run's id."""
        return digest(self.request_fields)

    @cached_property
    def candidates(self) -> tuple[CandidateInfo, ...]:
        infos = []
        for candidate in self.chain.candidates:
            identity = identity_of(candidate.model)
            settings = digest(identity.get("settings") or {})
            infos.append(CandidateInfo(candidate.label, digest(identity, candidate.options), settings))
        return tuple(infos)


class Crew:
    """What the rows of a batch share. This base is the crew of a run that is alone."""

    batch: str | None = None
    run_ids: Container[str] | None = None
    """The rows that it has now. An earlier call may have had others, which have since been edited."""
    on_repeat: OnRepeat = "ask"

    async def before_request(self) -> None:
        """May wait, or stop the run by raising."""

    async def before_tools(self) -> None:
        """May stop the run by raising."""

    @cached_property
    def first_writes(self) -> set[str]:
        """Fingerprints that no run outside the crew had begun. Searching again would wade through its own."""
        return set()

    def observe(self, attempt: Attempt) -> None:
        pass

    def is_cooling(self, label: str) -> bool:
        return False


async def in_worker_thread(work: Callable[[], Any]) -> Any:
    # A limiter of its own: the shared one would hold a large batch to 40 tools at a time.
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


def ignore(event: Event) -> None:
    pass


@dataclass(frozen=True)
class Host:
    """Where a run's events go, and where its sync tools run."""

    emit: Callable[[Event], None] = ignore
    on_calling_thread: Callable[[Callable[[], Any]], Awaitable[Any]] | None = None
    crew: Crew = field(default_factory=Crew)

    def __post_init__(self) -> None:
        if not callable(self.emit) or inspect.iscoroutinefunction(self.emit):
            raise UsageError("on_event takes a plain function. To await each event, use `agent.astream`.")
