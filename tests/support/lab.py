"""JupyterLab and Notebook 7 on loopback, in the Chromium on PATH.

Import the `lab_server` fixture together with `lab`, which is JupyterLab as installed, or with `any_lab`, which is each
front end in turn, with kernel subshells for comms off and on.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE = 60_000
FRONT_ENDS = [("lab", False), ("lab", True), ("notebook", False), ("notebook", True)]
"""Each front end, and whether it sends a widget's messages to a subshell."""
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "docmanager-extension/plugin": {"autosave": False},
    "apputils-extension/themes": {"adaptive-theme": True},
}


class LabServer:
    """One JupyterLab and one browser. Its settings, secrets and notebooks all live in `folder`."""

    def __init__(self, folder, browser):
        self.folder, self.browser, self.token = Path(folder), browser, secrets.token_hex(8)
        self.root, home = self.folder / "root", self.folder / "home"
        self.root.mkdir(parents=True)
        for plugin, settings in SETTINGS.items():
            self.configure(plugin, settings)
        places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR")
        env = {name: value for name, value in os.environ.items() if not name.endswith(("_API_KEY", "_BASE_URL"))}
        env |= {name: str(home / name) for name in (*places, "IPYTHONDIR")}
        env |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings"), "JUPYTER_TOKEN": self.token}
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
        options += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=", f"--ServerApp.root_dir={self.root}"]
        options += ["--JupyterNotebookApp.expose_app_in_browser=True"]
        self.log = self.folder / "lab.log"
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "jupyterlab", *options]
            self._process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self.url = self._wait_for_url(home / "JUPYTER_RUNTIME_DIR")

    def configure(self, plugin, settings):
        """A page reads its settings as it loads."""
        path = self.folder / "home" / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))

    def _wait_for_url(self, runtime):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self._process.poll() is None:
            for path in runtime.glob("jpserver-*.json"):
                if (text := path.read_text()).rstrip().endswith("}"):
                    return json.loads(text)["url"].rstrip("/")
            time.sleep(0.1)
        self.close()
        raise AssertionError(f"JupyterLab did not start:\n{self.log.read_text()}")

    def api(self, method, path):
        return httpx.request(
            method, f"{self.url}/api/{path}", params={"token": self.token}, trust_env=False, timeout=60
        )

    def close(self):
        self._process.terminate()
        self._process.wait(60)


class Lab:
    """One browser page and one folder. `page` is Playwright's."""

    def __init__(self, server, front_end="lab", subshells=False):
        self.server, self.folder = server, server.root / secrets.token_hex(4)
        self.front_end, self.subshells = front_end, subshells
        self.folder.mkdir()
        self.page = server.browser.new_page()
        self.page.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        self.outside_requests = []
        """What the page tried to load from anywhere but the server. The browser resolves no host name."""
        self.page.on("request", self._note_if_outside)

    def _note_if_outside(self, request):
        if not request.url.startswith((self.server.url, "data:", "blob:")):
            self.outside_requests.append(request.url)

    def open(self, *cells, name="test.ipynb", kernel=True):
        """Open a new notebook of these code cells or, with none, the file of that name in `folder`."""
        self.path = self.folder / name
        if cells:
            metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
            notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=metadata)
            nbformat.write(notebook, self.path)
        comms = "perCommTarget" if self.subshells else "disabled"
        self.server.configure("apputils-extension/kernels-settings", {"commsOverSubshells": comms})
        path = self.path.relative_to(self.server.root).as_posix()
        if self.front_end == "lab":
            self._open_in_lab(path, kernel)
        else:
            self._open_in_notebook(path)
        self.page.evaluate("panel.context.ready")
        if kernel:
            self.page.wait_for_function("panel.sessionContext.session?.kernel?.connectionStatus === 'connected'")
        if kernel and cells:  # a kernel that was there before may be too busy to answer
            self.page.evaluate("panel.sessionContext.session.kernel.info.then(() => null)")
        return self

    def _open_in_lab(self, path, kernel):
        self.page.goto(f"{self.server.url}/lab/workspaces/{secrets.token_hex(4)}?token={self.server.token}")
        self.page.wait_for_function("window.jupyterapp !== undefined")
        self.page.evaluate(
            """async ([path, kernel]) => {
                await jupyterapp.restored;
                const kernelPreference = kernel ? undefined : {shouldStart: false, canStart: false};
                window.panel = await jupyterapp.commands.execute("docmanager:open", {path, kernelPreference});
                jupyterapp.shell.collapseLeft();
            }""",
            [path, kernel],
        )

    def _open_in_notebook(self, path):
        self.page.goto(f"{self.server.url}/notebooks/{path}?token={self.server.token}")
        self.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.content?.notebookConfig !== undefined")
        self.page.evaluate("() => { window.panel = jupyterapp.shell.currentWidget }")

    def reload(self):
        """Load the page anew. It shows the notebook as it was last saved, and keeps its kernel."""
        return self.open(name=self.path.name)

    def restart(self):
        self.page.evaluate("panel.sessionContext.restartKernel().then(() => null)")

    def until(self, condition):
        """Wait for something outside the page, which goes on meanwhile."""
        deadline = time.monotonic() + PATIENCE / 1000
        while not condition():
            assert time.monotonic() < deadline, "It did not get there in time."
            self.page.wait_for_timeout(20)

    @staticmethod
    def button(within, name):
        return within.get_by_role("button", name=name, exact=True)

    def command(self, name):
        """Start one of JupyterLab's commands, such as `kernelmenu:interrupt`."""
        self.page.evaluate("name => { jupyterapp.commands.execute(name) }", name)

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-Cell-outputArea")

    def type(self, index, source):
        self.page.evaluate("([at, text]) => panel.model.cells.get(at).sharedModel.setSource(text)", [index, source])

    def start(self, index):
        """Run a cell without waiting for it. Returns a locator for its output."""
        self.page.evaluate(
            """index => {
                panel.content.activeCellIndex = index;
                window.running = jupyterapp.commands.execute("notebook:run-cell");
            }""",
            index,
        )
        return self.output(index)

    def run(self, index):
        output = self.start(index)
        self.page.evaluate("running.then(() => null, () => null)")
        return output

    def save(self):
        self.page.evaluate("panel.context.save()")
        return nbformat.read(self.path, as_version=4)

    def look(self, *, dark=False, width=1200, height=1000):
        self.page.set_viewport_size({"width": width, "height": height})
        self.page.emulate_media(color_scheme="dark" if dark else "light")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-light", str(not dark).lower())
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def close(self):
        self.page.close()
        for session in self.server.api("GET", "sessions").json():
            self.server.api("DELETE", f"sessions/{session['id']}")


@contextmanager
def serve_lab(folder):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need `chromium` on PATH."
    with sync_playwright() as playwright:
        only_loopback = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=chromium, args=only_loopback)
        # The pages share one cache, since loading the front end is most of what a test costs.
        server = LabServer(folder, browser.new_context(viewport={"width": 1200, "height": 1000}))
        try:
            yield server
        finally:
            server.close()


@pytest.fixture(scope="module")
def lab_server(tmp_path_factory):
    with serve_lab(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.fixture
def lab(lab_server):
    opened = Lab(lab_server)
    yield opened
    opened.close()


@pytest.fixture(params=FRONT_ENDS, ids=lambda each: f"{each[0]}-subshells" if each[1] else each[0])
def any_lab(lab_server, request):
    opened = Lab(lab_server, *request.param)
    yield opened
    opened.close()
