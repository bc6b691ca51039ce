"""Keeping a copy of a run true to the journal, whoever changes it there.

- A run that has its answer never changes, so it is not looked at again.
- An unfinished run gives way to a branch of its line that is worked on later, as it does when its cell is run again.
"""

import os
from contextlib import suppress

from nbfallback.errors import JournalError
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.view import RunView
from nbfallback.store.revisions import Revision, changes_by_line


def revision(run: RunView | RunRecorder) -> Revision:
    return Revision(run.id, len(run.state.records), run.status, run.error)


def catch_up(seen: RunRecorder, branches_since: float) -> RunRecorder:
    """The run as it is now, which is `seen` itself if nothing has changed or the journal can no longer say.

    A branch that was last worked on before `branches_since` is not followed: whoever asked for the run meant this one.
    """
    is_in_forked_child = seen.store.owner.pid != os.getpid()  # The connection is its parent's.
    if seen.status == "done" or not seen.is_stored or is_in_forked_child:
        return seen
    with suppress(JournalError):
        while True:
            latest = _latest_revision(seen, branches_since)
            found = RunRecorder.find(seen.store, latest.run_id) if latest and latest != revision(seen) else None
            seen = found or seen
            # A worker that has just finished looks like one that has died, so that verdict is checked again.
            if found is None or found.status != "interrupted":
                break
    return seen


def _latest_revision(seen: RunRecorder, branches_since: float) -> Revision | None:
    changes = changes_by_line(seen.store, [seen.line]).get(seen.line, [])
    own = next((change for change in changes if change.revision.run_id == seen.id), None)
    if own is None:
        return None
    gives_way = own.revision.status not in ("done", "running") and changes[-1].at >= branches_since
    return changes[-1].revision if gives_way else own.revision
