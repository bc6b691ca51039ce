"""Finding the models and tools for a run that was read from a journal, which holds neither."""

import threading
from dataclasses import replace

from nbfallback.errors import NbfallbackError, UsageError
from nbfallback.fallback.chain import Chain, as_chain
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.recorder import RunRecorder
from nbfallback.store.store import Store

REMEMBERED = 512
_setups: dict[tuple[str, str], AgentConfig] = {}
_lock = threading.Lock()
repinned: dict[tuple[str, str], Chain] = {}
"""By store and label, the models that `repin` was given here. They need not be any run's candidates."""


def remember(store: Store, line_or_batch: str, config: AgentConfig) -> None:
    """Note what last worked on these runs in this process."""
    key = store.token, line_or_batch
    with _lock:
        _setups.pop(key, None)
        _setups[key] = config
        if len(_setups) > REMEMBERED:
            del _setups[next(iter(_setups))]


def recall(recorder: RunRecorder) -> AgentConfig | None:
    header, token = recorder.state.header, recorder.store.token
    return _setups.get((token, header.line)) or _setups.get((token, header.batch or ""))


def recorded_chain(recorder: RunRecorder) -> Chain:
    """The run's candidates from their specs alone, if that gives the same endpoints and settings."""
    recorded = recorder.state.request.candidates
    try:
        chain = as_chain(info.label.partition("#")[0] for info in recorded)
    except NbfallbackError:
        chain = None
    if chain is None or AgentConfig(chain).candidates != recorded:
        raise UsageError(
            f"The models of run {recorder.id!r} ({', '.join(info.label for info in recorded)}) had endpoints or "
            "settings of their own, which a journal does not keep. Name them, or run its cell again first."
        )
    return chain


def revive(recorder: RunRecorder, chain: Chain | None = None) -> AgentConfig | None:
    """What can go on with the run here, if anything: the config that it had, or one that needs no code."""
    request = recorder.state.request
    if config := recall(recorder):
        return replace(config, chain=chain) if chain else config
    if request.tools or request.output:
        return None
    try:
        return AgentConfig(chain or recorded_chain(recorder), system=request.system)
    except UsageError:
        return None
