"""Which candidates a run's next step may ask, and in what order. No I/O."""

from typing import NamedTuple

from nbfallback.errors import ModelError
from nbfallback.fallback.chain import Chain
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.state import State


class Route(NamedTuple):
    chain: Chain
    pin: tuple[str, ...] = ()
    """See `Request.pin`."""
    preferred: tuple[str, ...] = ()
    """See `Traffic.preferred`."""


class Candidates:
    def __init__(self, state: State, config: AgentConfig, parent: State | None) -> None:
        self._state, self._config, self._parent = state, config, parent

    def route(self) -> Route | None:
        """The winner alone or, until there is one, all who may still be tried. None if the winner is not at hand."""
        pin = self._state.pin
        if pin is None:
            return self._open_route()
        winner = self._winner(self._state)
        return Route(winner, pin.route) if winner else None

    def _winner(self, state: State) -> Chain | None:
        assert state.pin
        label, chain, repinned = state.pin.route[0], self._config.chain, self._config.repinned
        is_listed = label in chain.labels
        if repinned and repinned.spec == label and (state.pin.reason == "repinned" or not is_listed):
            return repinned
        return chain.only(label) if is_listed else None

    def _open_route(self) -> Route:
        route = self._starting_with(self._parent) if self._parent and self._follows_parent() else None
        route = route or Route(self._config.chain)
        rejected = {rejection.model for rejection in self._state.rejections}
        labels = route.chain.labels
        passed = max((position + 1 for position, label in enumerate(labels) if label in rejected), default=0)
        # A fork may have been given just the model that its source had rejected.
        return route._replace(chain=Chain(route.chain.candidates[passed:])) if 0 < passed < len(labels) else route

    def _follows_parent(self) -> bool:
        """A follow-up asks its parent's winner first, unless it was given another chain than its parent had."""
        assert self._parent
        labels_then = tuple(info.label for info in self._parent.request.candidates)
        is_same_chain = self._config.chain.labels[: len(labels_then)] == labels_then
        return is_same_chain and self._parent.pin is not None and not self._state.is_fork

    def _starting_with(self, pinned: State) -> Route | None:
        """The winner of that run, and then the rest of the chain."""
        winner = self._winner(pinned)
        if winner is None or pinned.pin is None:
            return None
        rest = [candidate for candidate in self._config.chain.candidates if candidate.label != winner.spec]
        return Route(Chain([*winner.candidates, *rest]), preferred=pinned.pin.route)

    def route_if_moving(self, error: ModelError, skip_winner: bool) -> Route | None:
        """Where a pinned run may go after this failure of its winner. None if it has to stay."""
        state = self._state
        is_redo = state.origin is not None and state.origin.reason == "redo"
        if self._config.options.pin != "prefer" or state.pin is None or is_redo:
            return None
        route = self._starting_with(state)
        if route is None:
            return None
        winner, *rest = route.chain.candidates
        if not (winner.falls_back(error) and (rest or winner.wraps_a_chain)):
            return None
        return Route(Chain(rest)) if skip_winner and not winner.wraps_a_chain else route

    def falls_back_from(self, label: str, error: ModelError) -> bool:
        """Whether this candidate's bad output is a reason to start afresh on the next."""
        state = self._state
        was_chosen = state.pin is not None and state.pin.reason != "won"
        if state.calls or was_chosen:
            return False
        *earlier, _ = self._open_route().chain.candidates
        return any(candidate.label == label and candidate.falls_back(error) for candidate in earlier)
