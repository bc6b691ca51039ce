"""What this process remembers from one run to the next, and what it knows of the notebook that it serves.

A journal holds no code. So that `journal[run_id].approve()` can go on with a run, the session remembers which
config last worked on it. IPython is looked at if it is there, and never imported.
"""

import os
import sys
import uuid
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from nbfallback.runner.config import AgentConfig
from nbfallback.store.records import Header, digest
from nbfallback.store.sqlite import DEFAULT_PATH
from nbfallback.store.store import MEMORY, Store, locate
from nbfallback.store.writes import CellExecution

RECENT_CONFIGS = 512


class Session:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        """The IPython shell, or None in a script."""
        self._id = uuid.uuid4().hex
        self._addresses: dict[str, str] = {}
        self._executions: defaultdict[str, list[str]] = defaultdict(list)
        self._used_runs: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._stores: WeakValueDictionary[str, Store] = WeakValueDictionary()
        # A config is found for as long as anything holds it. An agent does, and so does an unfinished run. A service
        # may make an agent for every request, so only a notebook holds on to the configs of all its finished runs.
        self._configs: WeakValueDictionary[tuple[str, str], AgentConfig] = WeakValueDictionary()
        self._unfinished: dict[tuple[str, str], AgentConfig] = {}
        self._finished: deque[AgentConfig] = deque(maxlen=None if shell else RECENT_CONFIGS)

    def remember(self, store: Store, line_or_batch: str, config: AgentConfig, finished: bool = False) -> None:
        key = _name_of(store), line_or_batch
        self._configs[key] = config
        if finished:
            self._unfinished.pop(key, None)
            self._finished.append(config)
        else:
            self._unfinished[key] = config

    def recall(self, store: Store, header: Header) -> AgentConfig | None:
        """The config that last worked on this run here, alone or in its batch."""
        name = _name_of(store)
        return self._configs.get((name, header.line)) or self._configs.get((name, header.batch or ""))

    def note_used(self, store: Store, run_ids: Iterable[str]) -> None:
        if self.shell:
            self._stores[_name_of(store)] = store
            self._used_runs[_name_of(store)].update(dict.fromkeys(run_ids))

    def used_runs(self, store: Store) -> list[str]:
        """The ids of the runs that this notebook has made or replayed, in the order in which it met them."""
        return list(self._used_runs[_name_of(store)])

    def store_that_had(self, run_id: str) -> Store | None:
        """An open journal in which this notebook has made or replayed the run."""
        return next((store for name, store in self._stores.items() if run_id in self._used_runs[name]), None)

    def default_journal(self) -> str:
        return self.lasting_address(os.environ.get("NBFALLBACK_JOURNAL") or str(DEFAULT_PATH))

    def lasting_address(self, where: str) -> str:
        """In a notebook, a path keeps the meaning that it first had, or `%cd` would hide the earlier writes."""
        if not (hasattr(self.shell, "kernel") or self.current_cell()):
            return locate(where)
        return self._addresses.setdefault(where, locate(where))

    @property
    def replay_only(self) -> bool:
        """Whether the environment or the notebook's `%config` has turned replay-only mode on for every agent."""
        if os.environ.get("NBFALLBACK_REPLAY_ONLY", "").lower() not in ("", "0", "false", "no"):
            return True
        return bool(self.magics and self.magics.replay_only)

    @property
    def aliases(self) -> Mapping[str, str]:
        return self.magics.aliases if self.magics else {}

    @property
    def magics(self) -> Any:
        """The extension's settings, or None where it is not loaded."""
        return self.shell.magics_manager.registry.get("AgentMagics") if self.shell else None

    def current_cell(self) -> CellExecution | None:
        """The cell that is running now. None in a script, and in a widget's callback."""
        if hasattr(self.shell, "kernel"):
            request = self.shell.get_parent() or {}
            if request.get("header", {}).get("msg_type") != "execute_request":
                return None
            metadata = request.get("metadata", {})
            cell_id = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
            content = request["content"]
            return self._cell(cell_id, content["code"], request["header"]["msg_id"], content.get("allow_stdin", True))
        running = self.shell.displayhook.exec_result if self.shell else None
        if running is None:
            return None
        execution = vars(running).setdefault("nbfallback_execution", uuid.uuid4().hex)
        return self._cell(running.info.cell_id, running.info.raw_cell, execution, is_interactive=True)

    def deleted_cells(self) -> set[str]:
        """The cells that were deleted just before the running one. JupyterLab and Notebook 7 report them."""
        request = self.shell.get_parent() if hasattr(self.shell, "kernel") else None
        deleted = (request or {}).get("metadata", {}).get("deletedCells") or ()
        return {digest(ascii(cell_id)) for cell_id in deleted}

    def _cell(self, cell_id: str | None, text: str, execution: str, is_interactive: bool) -> CellExecution:
        cell = source = digest(ascii(text.strip()))
        if cell_id:
            cell = digest(ascii(cell_id))
        elif not is_interactive:
            # nbclient runs each cell once, so the same text again is another cell.
            executions = self._executions[source]
            if execution not in executions:
                executions.append(execution)
            cell = digest(source, executions.index(execution))
        return CellExecution(
            cell=cell,
            has_id=bool(cell_id),
            source=source,
            kernel=self._id,
            execution=digest(self._id, execution),
        )


def _name_of(store: Store) -> str:
    return store.owner.token if store.address == MEMORY else store.address


_session = Session(shell=None)


def current_session() -> Session:
    """One for each IPython shell, which in all but tests is one for each process."""
    global _session
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_ipython() if get_ipython else None
    if shell is not _session.shell:
        _session = Session(shell)
    return _session
