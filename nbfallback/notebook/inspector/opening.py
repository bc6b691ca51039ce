"""Showing the inspector: live where a person can use it, and otherwise as its snapshot alone."""

from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from nbfallback.history import Journal
from nbfallback.journal.listing import Filter
from nbfallback.notebook.inspector import views
from nbfallback.notebook.inspector.browsing import Browsing


def _request() -> dict[str, Any]:
    shell: Any = get_ipython()  # type: ignore[no-untyped-call]
    return shell.get_parent() if hasattr(shell, "get_parent") else {}


def is_attended() -> bool:
    """A notebook that someone has open lets a cell ask for input. nbclient and nbval don't."""
    return bool(_request().get("content", {}).get("allow_stdin"))


def inspect(journal: Journal, filters: dict[str, Any], run_id: str | None, flags: str) -> None:
    view = Browsing(journal, Filter(**filters), run_id, flags)
    if not is_attended():
        display(views.snapshot(view), raw=True)  # type: ignore[no-untyped-call]
        return
    from nbfallback.notebook.inspector.widget import Inspector

    Inspector(view).show(_request()["metadata"].get("cellId") or (journal.name, run_id))
