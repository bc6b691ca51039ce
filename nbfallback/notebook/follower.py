"""The one thread that keeps all of a kernel's cards true to the journal.

It asks each journal one question a round, about the runs that may still change. With none of those, the thread ends.
"""

import atexit
import threading
import time
from collections import defaultdict
from contextlib import suppress
from queue import Empty, SimpleQueue

from nbfallback.errors import JournalError
from nbfallback.notebook.card import RunCard
from nbfallback.notebook.widgets import start_in_thread
from nbfallback.runner.recorder import RunRecorder
from nbfallback.store.revisions import changes_by_line
from nbfallback.store.store import Store

POLL_SECONDS = 0.25
SLOWDOWN = 200
"""Between rounds it waits at least this many times the processor time that the queries took, up to `LONGEST_WAIT`."""
LONGEST_WAIT = 2.0
MOST_FOLLOWED = 400
"""Older cards stay as they are, with their date."""
MOST_WITH_WIDGETS = 20


class CardFollower:
    def __init__(self) -> None:
        self._followed: dict[RunCard, RunRecorder] = {}
        """Oldest first."""
        self._lock = threading.Lock()
        self._is_polling = False
        self._rounds_wanted: SimpleQueue[threading.Event] = SimpleQueue()
        atexit.register(self._remove_buttons)

    @property
    def cards(self) -> list[RunCard]:
        return list(self._followed.copy())

    def follow(self, card: RunCard, run: RunRecorder) -> None:
        """Of the cards of one run, only the newest has buttons."""
        if not (card.output.has_widgets and card.may_change):  # nbval compares an output as it was first shown
            return
        with self._lock:
            self._followed.pop(card, None)
            older = list(self._followed.items())[::-1]
            self._followed[card] = run
            if not self._is_polling:
                self._is_polling = True
                start_in_thread("nbfallback-follow", self._poll)
        for age, (other, others_run) in enumerate(older, start=1):
            if age >= MOST_WITH_WIDGETS or (others_run.store is run.store and others_run.line == run.line):
                other.give_up_widgets()
            if age >= MOST_FOLLOWED:
                other.withdraw()

    def catch_up(self) -> None:
        """Have a round made now. A journal that does not answer holds the caller up for only a moment."""
        with self._lock:
            if not self._is_polling:
                return
            self._rounds_wanted.put(round_ended := threading.Event())
        round_ended.wait(LONGEST_WAIT)

    def _remove_buttons(self) -> None:
        """A front end disables widgets when their kernel restarts, but not when it is shut down."""
        for card in self.cards:
            card.output.remove_buttons()

    def _poll(self) -> None:
        wait = POLL_SECONDS
        while True:
            round_ended = threading.Event()
            with suppress(Empty):
                round_ended = self._rounds_wanted.get(timeout=wait)
            try:
                wait = min(max(SLOWDOWN * self._refresh_all(), POLL_SECONDS), LONGEST_WAIT)
            except BaseException:
                self._is_polling = False  # The next card starts another thread.
                raise
            finally:
                round_ended.set()
            with self._lock:
                self._followed = {card: run for card, run in self._followed.items() if card.may_change}
                if not self._followed and self._rounds_wanted.empty():
                    self._is_polling = False
                    return

    def _refresh_all(self) -> float:
        """Returns the processor time that the queries took."""
        by_store: defaultdict[Store, dict[RunCard, str]] = defaultdict(dict)
        for card, run in self._followed.copy().items():
            by_store[run.store][card] = run.line
        seconds = 0.0
        for store, lines in by_store.items():
            with suppress(JournalError):  # The cards are dated, and catch up once the journal answers again.
                began = time.thread_time()
                changes = changes_by_line(store, set(lines.values()))
                seconds += time.thread_time() - began
                for card, line in lines.items():
                    card.refresh(changes.get(line, ()))
        return seconds
