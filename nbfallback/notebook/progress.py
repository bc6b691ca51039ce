"""A batch in its cell: a widget while it runs, then a static card."""

from collections.abc import Callable, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from IPython.display import display

from nbfallback.agent import Agent
from nbfallback.batch.progress import BatchProgress
from nbfallback.errors import RunPausedError
from nbfallback.notebook import batch_card
from nbfallback.notebook.widgets import Slot, close, html, panel, shows_widgets
from nbfallback.render.style import count
from nbfallback.runner.config import OnRepeat

if TYPE_CHECKING:
    from pandas import DataFrame

FRAME_SECONDS = 0.09
BLINK_SECONDS = 0.15
"""A batch that ends sooner, as most replays do, gets no widget."""


class ProgressWidget:
    """A batch's progress, shown until the block ends: `with ProgressWidget() as w: agent.map(..., on_progress=w)`."""

    def __init__(self) -> None:
        self.latest: BatchProgress | None = None
        self._slot = Slot()
        self._shown = shows_widgets()
        self._due = monotonic() + BLINK_SECONDS
        self._text: Any = None
        self._panel: Any = None

    def __enter__(self) -> Self:
        return self

    def __call__(self, progress: BatchProgress) -> None:
        self.latest = progress
        if not self._shown or monotonic() < self._due:
            return
        self._due = monotonic() + FRAME_SECONDS
        if self._panel is None:
            self._text = html()
            self._panel = panel(self._text)
            self._slot.show(self._panel)
        self._text.value = str(batch_card.live(progress))

    def __exit__(self, *exc_info: object) -> None:
        self._slot.clear()
        if self._panel:
            close(self._panel)


def run_batch(
    agent: Agent,
    frame: "DataFrame",
    template: str,
    *,
    jobs: int,
    on_repeat: OnRepeat,
    sample: int,
    variables: Mapping[str, Any],
    assign: Callable[["DataFrame"], None],
) -> "DataFrame":
    """`assign` gets the rows so far however the batch ends. Rows that wait for a decision fail the cell."""
    widget = ProgressWidget()

    def conclude(result: "DataFrame", ending: BaseException | None) -> None:
        assign(result)
        if widget.latest:
            display(batch_card.mimebundle(widget.latest, result, ending), raw=True)  # type: ignore[no-untyped-call]

    try:
        with widget:
            options: dict[str, Any] = {"jobs": jobs, "sample": sample, "on_repeat": on_repeat}
            result = agent.map(frame, template, **options, variables=variables, on_progress=widget)
    except BaseException as error:
        if "partial" in vars(error):
            conclude(vars(error)["partial"], error)
        raise
    conclude(result, None)
    if widget.latest and widget.latest.paused:
        raise RunPausedError(
            f"The batch has {count(widget.latest.paused, 'paused row')}. Each row's `error` says what it waits for, "
            "and `%journal RUN_ID` shows its run. Decide, then run the cell again."
        )
    return result
