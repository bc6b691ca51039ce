"""A batch from start to end, for blocking and for async callers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from anyio.lowlevel import checkpoint

from nbfallback.batch.progress import BatchProgress
from nbfallback.batch.scheduler import Batch
from nbfallback.blocking import Task

if TYPE_CHECKING:
    from pandas import DataFrame

Report = Callable[[BatchProgress], None]
Keep = Callable[["DataFrame"], None]


def block(batch: Batch, report: Report | None, keep: Keep) -> "DataFrame":
    """The first interrupt halts the batch, and the second cancels what is in flight."""
    task: Task[None] = Task()
    report = report or _ignore
    with _keeping_partial(batch, report, keep):
        try:
            for _ in batch.prepare():
                report(batch.progress())
            task.start(lambda: batch.work(task.send))
            _follow(task, report)
            task.result()
        except KeyboardInterrupt:
            batch.halt()
            if batch.is_working:
                _follow(task, report)
            raise
        finally:
            task.cancel()
        return batch.result()


def _ignore(progress: BatchProgress) -> None:
    pass


def _follow(task: Task[None], report: Report) -> None:
    for progress in task.items():
        report(progress)


async def run(batch: Batch, report: Report | None, keep: Keep) -> "DataFrame":
    report = report or _ignore
    with _keeping_partial(batch, report, keep):
        for _ in batch.prepare():
            report(batch.progress())
            await checkpoint()
        await batch.work(report)
        return batch.result()


@contextmanager
def _keeping_partial(batch: Batch, report: Report, keep: Keep) -> Iterator[None]:
    """However the batch ends, the last report is of its end."""
    try:
        yield
    except BaseException as error:
        vars(error)["partial"] = partial = batch.result()
        keep(partial)
        raise
    finally:
        report(batch.progress())
