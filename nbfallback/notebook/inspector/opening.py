"""Showing the inspector: live where a person can use it, and otherwise as its snapshot alone."""

from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from nbfallback.journal import Journal
from nbfallback.notebook.inspector import views
from nbfallback.notebook.inspector.browsing import Browsing
from nbfallback.notebook.widgets import shows_widgets
from nbfallback.store.queries import RunFilter


def inspect(journal: Journal, filters: dict[str, Any], run_id: str | None, flags: str) -> None:
    view = Browsing(journal, RunFilter(**filters), run_id, flags)
    if not shows_widgets():
        display(views.snapshot(view), raw=True)  # type: ignore[no-untyped-call]
        return
    from nbfallback.notebook.inspector.widget import Inspector

    shell: Any = get_ipython()
    cell = shell.get_parent().get("metadata", {}).get("cellId")
    Inspector(view).show(cell or (journal.name, run_id))
