"""A real ipykernel, driven as a front end would drive it. Import the `kernel` fixture, or make a `Kernel`."""

import os
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager

WIDGET = "application/vnd.jupyter.widget-view+json"
CLICK = {"method": "custom", "content": {"event": "click"}}


@dataclass
class Cell:
    """What one request produced. `outputs` are as a front end shows them, with later updates applied."""

    id: str
    outputs: list = field(default_factory=list)
    messages: list = field(default_factory=list)
    error: dict | None = None
    done: bool = False

    def shown(self, mime):
        return "\n".join(filter(None, (output.get(mime) for output in self.outputs)))

    @property
    def text(self):
        return self.shown("text/plain")

    @property
    def html(self):
        return self.shown("text/html")

    @property
    def printed(self):
        return "".join(output.get("stream", "") for output in self.outputs)

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(self.error["traceback"])) if self.error else ""


class ThisPython(KernelSpecManager):
    def get_kernel_spec(self, kernel_name):
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, language="python")


class Kernel:
    def __init__(self, folder=".", env=None, load=True):
        self._folder, self._load = Path(folder).resolve(), load
        self._env = {**os.environ, "IPYTHONDIR": str(self._folder / ".ipython"), **(env or {})}
        self._start()

    def _start(self):
        self.manager = KernelManager(kernel_spec_manager=ThisPython())
        self.manager.start_kernel(cwd=self._folder, env=self._env)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(90)
        self._cells, self._displays = {}, {}
        self.widgets = {}
        """The state of each open widget, by its id."""
        self.answers = []
        """What to type at the next prompts for input."""
        self.prompts = []
        if self._load:
            self.run("%load_ext nbfallback")

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def restart(self):
        self.close()
        self._start()

    def interrupt(self):
        self.manager.interrupt_kernel()

    def start(self, code, interactive=True, cell_id=None, deleted=()):
        """Send a cell and return at once. nbclient and nbval are not `interactive`, and only JupyterLab gives an id."""
        content = {"code": code, "silent": False, "allow_stdin": interactive, "stop_on_error": False}
        metadata = {"cellId": cell_id, "deletedCells": list(deleted)} if cell_id else {}
        message = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(message)
        return self._track(message["header"]["msg_id"])

    def _track(self, message_id):
        self._cells[message_id] = cell = Cell(message_id)
        return cell

    def finish(self, cell, timeout=90):
        self.until(lambda: cell.done, timeout)
        return cell

    def run(self, code, fails=False, **options):
        cell = self.finish(self.start(code, **options))
        assert bool(cell.error) == fails, cell.traceback or f"The cell did not fail:\n{cell.text}"
        return cell

    def value(self, expression):
        """A literal, from the kernel."""
        return eval(self.run(f"print(repr(({expression})))").printed)

    def reply(self, message_id):
        """The shell's reply to a request, such as `kernel.client.complete(...)`."""
        while (reply := self.client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != message_id:
            pass
        return reply["content"]

    def complete(self, code):
        return self.reply(self.client.complete(code))["matches"]

    def find(self, **state):
        """The ids of the open widgets that have this state, as in `find(description="Stop")`."""
        return [key for key, widget in self.widgets.items() if state.items() <= widget.items()]

    def send(self, widget, data):
        message = self.client.session.msg("comm_msg", {"comm_id": widget, "data": data})
        self.client.shell_channel.send(message)
        return self._track(message["header"]["msg_id"])

    def click(self, description):
        self.until(lambda: self.find(description=description))
        return self.finish(self.send(self.find(description=description)[0], CLICK))

    def set(self, widget, **state):
        return self.finish(self.send(widget, {"method": "update", "state": state, "buffer_paths": []}))

    @property
    def live(self):
        """The HTML of all open widgets."""
        return "\n".join(str(widget.get("value", "")) for widget in self.widgets.values())

    def until(self, condition, timeout=60):
        """Take in the kernel's messages until the condition holds."""
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, "The kernel did not get there in time."
            try:
                self._take(self.client.get_iopub_msg(timeout=0.01))
            except Empty:
                if self.client.stdin_channel.msg_ready():
                    self.prompts.append(self.client.get_stdin_msg()["content"])
                    self.client.input(self.answers.pop(0))

    def _take(self, message):
        kind, content = message["msg_type"], message["content"]
        cell = self._cells.get(message["parent_header"].get("msg_id")) or Cell("")
        cell.messages.append(message)
        display_id = content.get("transient", {}).get("display_id")
        if kind in ("display_data", "execute_result"):
            cell.outputs.append(dict(content["data"]))
            self._displays[display_id] = cell.outputs[-1]
        elif kind == "update_display_data" and display_id in self._displays:
            self._displays[display_id].clear()
            self._displays[display_id].update(content["data"])
        elif kind == "stream":
            cell.outputs.append({"stream": content["text"]})
        elif kind == "error":
            cell.error = content
        elif kind == "status":
            cell.done = content["execution_state"] == "idle"
        elif kind in ("comm_open", "comm_msg") and "state" in content["data"]:
            self.widgets.setdefault(content["comm_id"], {}).update(content["data"]["state"])
        elif kind == "comm_close":
            self.widgets.pop(content["comm_id"], None)


@pytest.fixture
def kernel(tmp_path):
    """A fresh kernel in the test's folder, with the extension loaded."""
    with Kernel(tmp_path) as started:
        yield started
