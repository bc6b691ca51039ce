import os
import signal
from pathlib import Path

import psutil
import pytest

from nbfallback import UsageError
from nbfallback.notebook.playground import Playground
from tests.support.journals import as_nbval_sees
from tests.support.kernel import WIDGET, kernel  # noqa: F401

SCRIPT = """
board.set("primary", 429); board.run(hold_at=2); board.second_worker()
board.crash(); board.heal(); board.resume()
"""


@pytest.fixture
def board():
    with Playground(pace=0) as opened:
        yield opened


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_whole_script_is_played_by_real_processes(board, monkeypatch):
    monkeypatch.setenv("NBFALLBACK_REPLAY_ONLY", "1")
    assert "429" in board.hint
    board.set("sim/primary", 429)
    board.run(hold_at=2)
    first = psutil.Process(board.workers[0].pid)
    assert board.pin == "sim/backup"
    assert board.requests == {"primary": 1, "backup": 1, "reserve": 0}
    assert board.journal.claims()[["pid", "alive"]].values.tolist() == [[first.pid, True]]
    assert "second worker" in board.hint

    board.second_worker()
    assert board.workers[1].state == "refused"
    assert sum(board.requests.values()) == 2
    assert "Crash" in board.hint

    board.crash()
    assert is_gone(first)
    assert "Heal" in board.hint
    assert board.journal.runs()["status"].tolist() == ["interrupted"]
    assert board.journal.count(status="interrupted") == 1
    assert board.journal.count(status="running") == 0

    board.heal()
    board.resume()
    assert board.requests == {"primary": 1, "backup": 4, "reserve": 0}
    assert board.journal["teapot-1"].model == "sim/backup"
    assert board.journal.tool_calls()["tool"].tolist() == ["look_up_order", "check_stock", "send_replacement"]
    assert len(board.lessons) == 4
    assert "401" in board.hint
    assert not Path(".nbfallback").exists()


def test_a_bad_key_and_a_cut_answer_do_not_fall_back(board):
    board.set("primary", "401")
    board.run()
    board.set("primary", "cut mid-answer")
    board.resume()
    assert board.requests == {"primary": 2, "backup": 0, "reserve": 0}
    assert board.lessons == ["A bad key does not fall back", "A cut answer does not switch"]


def test_no_other_model_steps_in_for_the_pinned_one(board):
    board.set("primary", "overloaded")
    board.run(hold_at=2)
    board.set("backup", 503)
    board.resume()
    assert "pinned to sim/backup, so no other model" in repr(board)
    assert board.requests["reserve"] == 0


def test_a_finished_run_is_replayed_and_its_answer_is_shown_once(board):
    board.run()
    board.resume()
    assert "replayed its answer" in repr(board)
    assert "".join(board.log.live.text) == board.journal["teapot-1"].text


def test_a_worker_that_is_killed_from_outside_is_reported(board):
    board.run(hold_at=2)
    os.kill(board.workers[0].pid, signal.SIGKILL)
    with board.changed:
        assert board.changed.wait_for(lambda: board.workers[0].state == "killed", 60)
    assert "Resume" in board.hint


def test_a_run_can_be_stepped_through_also_after_a_crash(board):
    for steps in (1, 2):
        board.step()
        assert board.workers[0].state == "held"
        assert board.requests["primary"] == board.journal["teapot-1"].state.answered == steps
    board.crash()
    board.step()
    assert (board.workers[1].state, board.requests["primary"]) == ("held", 3)
    board.step()
    assert board.journal["teapot-1"].status == "done"
    board.step()
    assert board.journal.runs()["status"].tolist() == ["done", "running"]


def test_a_worker_that_is_told_to_hold_finishes_its_step_first(board):
    board.set("primary", "stall")
    board.run(wait=False)
    with board.changed:
        assert board.changed.wait_for(lambda: board.log.live.open_attempts, 60)
    board.hold(wait=False)
    with pytest.raises(UsageError, match="about to"):
        board.hold()
    board.heal()
    with board.changed:
        assert board.changed.wait_for(lambda: board.workers[0].state == "held", 60)
    assert board.journal["teapot-1"].state.answered == 1
    board.resume()
    assert board.workers[0].state == "done"


def test_a_model_that_is_slower_than_the_deadline_is_not_called_fine(board):
    board.set("primary", latency=5)
    assert "sim/primary  too slow" in repr(board)
    board.heal()
    assert "sim/primary  fine" in repr(board)


def test_a_closed_board_shows_no_live_worker(kernel):  # noqa: F811
    cell = kernel.run("%agent playground --pace 0 -o board")
    kernel.run("board.run(hold_at=2)")
    kernel.until(lambda: "held by" in cell.html)
    kernel.click("Close")
    assert "held by" not in cell.html
    assert "Worker 1 was killed" in cell.text


def test_mistakes_are_refused_by_name(board):
    for act, message in [
        (lambda: board.set("primry", 429), "Did you mean 'primary'"),
        (lambda: board.set("primary", "stal"), "Did you mean 'stall'"),
        (lambda: board.set("primary", latency=-1), "latency"),
        (lambda: board.run(hold_at=0), "hold_at"),
        (board.crash, "No worker"),
        (board.hold, "No worker"),
        (board.second_worker, "No worker"),
        (board.resume, "no run to resume"),
    ]:
        with pytest.raises(UsageError, match=message):
            act()
    assert not board.log.lines


def test_a_new_playground_ends_the_last(board):
    board.run(hold_at=2)
    worker, folder = psutil.Process(board.workers[0].pid), Path(board.journal.name).parent
    Playground(pace=0).close()
    assert is_gone(worker)
    assert not folder.exists()
    with pytest.raises(UsageError, match="closed"):
        board.run()


def test_unattended_it_shows_the_same_static_board_each_time(kernel):  # noqa: F811
    def play():
        opened = kernel.run("%agent playground --pace 0 -o board", interactive=False)
        played = kernel.run(f"{SCRIPT}board", interactive=False)
        return opened, as_nbval_sees(opened.text + opened.html + played.text + played.html)

    opened, board_shown = play()
    assert board_shown == play()[1]
    assert "the pin holds" in board_shown
    assert "RunBusyError" in board_shown
    assert not kernel.widgets
    assert all(WIDGET not in output for output in opened.outputs)


def test_workers_survive_an_interrupt_but_neither_they_nor_the_folder_outlive_the_kernel(kernel):  # noqa: F811
    cell = kernel.run("%agent playground --pace 0 -o board")
    kernel.run("board.run(hold_at=2)")
    kernel.interrupt()
    kernel.click("Resume")
    kernel.until(lambda: "finished the run" in kernel.live and "finished the run" in cell.html)
    kernel.run("board.run(hold_at=2)")
    process = psutil.Process(kernel.value("__import__('os').getpid()"))
    workers = process.children()
    assert len(workers) == 2
    folder = Path(kernel.value("board.journal.name")).parent
    os.killpg(process.pid, signal.SIGKILL)  # as Jupyter does
    kernel.until(lambda: all(map(is_gone, workers)))
    assert not folder.exists()
