"""What an agent brings to a run: its models, tools and limits. None of it ever comes out of a journal."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

from nbfallback.errors import NbfallbackError, UsageError, require_choice, require_number
from nbfallback.fallback.admission import OnRateLimit
from nbfallback.fallback.chain import Chain, as_chain
from nbfallback.messages import Message
from nbfallback.output import Output
from nbfallback.providers.model import identity_of
from nbfallback.store.records import CandidateInfo, RequestEntry, digest
from nbfallback.tools import Tool

OnRepeat = Literal["ask", "approve", "reuse"]
PinMode = Literal["strict", "prefer"]


@dataclass(frozen=True)
class AgentOptions:
    """The arguments of `Agent` that have no bearing on what a model is sent."""

    retries: int = 2
    max_steps: int = 50
    max_cost: float | None = None
    claim_ttl: float = 30
    replay: bool = True
    replay_only: bool = False
    on_repeat: OnRepeat = "ask"
    pin: PinMode = "strict"
    on_rate_limit: OnRateLimit = "wait"

    def __post_init__(self) -> None:
        require_number("retries", self.retries, 0, whole=True)
        require_number("max_steps", self.max_steps, 1, whole=True)
        require_number("claim_ttl", self.claim_ttl, 0.01)
        if self.max_cost is not None:
            require_number("max_cost", self.max_cost, 0)
        if self.replay_only and not self.replay:
            raise UsageError("replay=False never uses the journal's answers, and replay_only no others. Choose one.")
        require_choice("on_repeat", self.on_repeat, get_args(OnRepeat))
        require_choice("pin", self.pin, get_args(PinMode))
        require_choice("on_rate_limit", self.on_rate_limit, get_args(OnRateLimit))


@dataclass(frozen=True)
class AgentConfig:
    chain: Chain
    tools: dict[str, Tool] = field(default_factory=dict)
    undeclared: tuple[str, ...] = ()
    """The tools that were given as plain functions."""
    system: str | None = None
    output: Output | None = None
    options: AgentOptions = field(default_factory=AgentOptions)
    repinned: Chain | None = None
    """The model that `run.repin` was given. It need not be one of the candidates."""
    history: tuple[Message, ...] = ()

    def latest(self) -> "AgentConfig":
        """For a config that was kept from earlier: a copy with any tool that has since been defined anew."""
        tools = {name: each.latest() for name, each in self.tools.items()}
        return self if tools == self.tools else replace(self, tools=tools)

    @property
    def has_effects(self) -> bool:
        return any(tool.effect != "read" for tool in self.tools.values())

    @property
    def has_guarded_tools(self) -> bool:
        return any(tool.is_guarded for tool in self.tools.values())

    @cached_property
    def request_fields(self) -> dict[str, Any]:
        """Its share of a run's request record."""
        return {
            "candidates": describe_candidates(self.chain),
            "bare_identities": bare_identities(self.chain),
            "system": self.system,
            "tools": tuple(self.tools[name].spec for name in sorted(self.tools)),
            "output": self.output.spec if self.output else None,
            "history": self.history,
        }

    @cached_property
    def digest(self) -> str:
        """Its share of an unnamed run's id."""
        return self.digest_with(self.request_fields["candidates"])

    def digest_with(self, candidates: tuple[CandidateInfo, ...]) -> str:
        """What `digest` would be with another chain."""
        sent = {name: self.request_fields[name] for name in ("system", "tools", "output")}
        return digest({"candidates": candidates, **sent}, *self.history)


def describe_candidates(chain: Chain) -> tuple[CandidateInfo, ...]:
    described = []
    for candidate in chain.candidates:
        identity = identity_of(candidate.model)
        settings = digest(identity.get("settings") or {})
        described.append(CandidateInfo(candidate.label, digest(identity, candidate.options), settings))
    return tuple(described)


def bare_identities(chain: Chain) -> tuple[str, ...]:
    if not any(candidate.options for candidate in chain.candidates):
        return ()
    return tuple(digest(identity_of(candidate.model), {}) for candidate in chain.candidates)


def recorded_chain(request: RequestEntry) -> Chain | None:
    """A run's candidates from their specs alone. None unless that gives the same endpoints and settings."""
    try:
        chain = as_chain(info.label.partition("#")[0] for info in request.candidates)
    except NbfallbackError:
        return None
    return chain if describe_candidates(chain) == request.candidates else None
