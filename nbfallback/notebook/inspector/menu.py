"""A menu whose options come from the journal."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from nbfallback.notebook.widgets import make

MOST_OPTIONS = 300


class Menu:
    """A dropdown. The page reports a choice by its place in the list, so an option that is there never moves."""

    def __init__(self, classes: str, on_choice: Callable[[Any], object], **traits: Any) -> None:
        self.widget = make("Dropdown", classes, **traits)
        self.widget.observe(lambda change: on_choice(change.new), "value")
        self._labels: dict[Hashable, str] = {}
        self._chosen: Hashable = None

    def show(self, labels: Mapping[Any, str], chosen: Hashable) -> None:
        """The widget is set only after a change, or that would undo a choice that is waiting for the kernel."""
        labels = self._labels | dict(labels)
        labels = {value: labels[value] for at, value in enumerate(labels) if at < MOST_OPTIONS or value == chosen}
        if (labels, chosen) != (self._labels, self._chosen):
            with self.widget.hold_sync():
                if labels != self._labels:
                    self.widget.options = [(label, value) for value, label in labels.items()]
                self.widget.index = list(labels).index(chosen)
            self._labels, self._chosen = labels, chosen

    def reset(self) -> None:
        """Let the next `show` drop the options that it does not name."""
        self._labels = {}
