"""Finding the models and tools for a run that was read from a journal, which holds neither."""

import threading
from dataclasses import replace

from nbfallback.errors import NbfallbackError, UsageError
from nbfallback.fallback.chain import Chain, as_chain
from nbfallback.journal.store import Store
from nbfallback.runner.ledger import Ledger
from nbfallback.runner.setup import Setup

REMEMBERED = 512
_setups: dict[tuple[str, str], Setup] = {}
_lock = threading.Lock()
repinned: dict[tuple[str, str], Chain] = {}
"""By store and label, the models that `repin` was given here. They need not be any run's candidates."""


def remember(store: Store, line_or_batch: str, setup: Setup) -> None:
    """Note what last worked on these runs in this process."""
    key = store.token, line_or_batch
    with _lock:
        _setups.pop(key, None)
        _setups[key] = setup
        if len(_setups) > REMEMBERED:
            del _setups[next(iter(_setups))]


def recall(ledger: Ledger) -> Setup | None:
    header, token = ledger.state.header, ledger.store.token
    return _setups.get((token, header.line)) or _setups.get((token, header.batch or ""))


def recorded_chain(ledger: Ledger) -> Chain:
    """The run's candidates from their specs alone, if that gives the same endpoints and settings."""
    recorded = ledger.state.request.candidates
    try:
        chain = as_chain(info.label.partition("#")[0] for info in recorded)
    except NbfallbackError:
        chain = None
    if chain is None or Setup(chain).candidates != recorded:
        raise UsageError(
            f"The models of run {ledger.id!r} ({', '.join(info.label for info in recorded)}) had endpoints or "
            "settings of their own, which a journal does not keep. Name them, or run its cell again first."
        )
    return chain


def revive(ledger: Ledger, chain: Chain | None = None) -> Setup | None:
    """What can go on with the run here, if anything: the setup that it had, or one that needs no code."""
    request = ledger.state.request
    if setup := recall(ledger):
        return replace(setup, chain=chain) if chain else setup
    if request.tools or request.output:
        return None
    try:
        return Setup(chain or recorded_chain(ledger), system=request.system)
    except UsageError:
        return None
