"""A first cell for tests of what a notebook shows. Its tools leave files behind, or wait for one that a test makes."""

SETUP = """%load_ext nbfallback
import time
from pathlib import Path
from nbfallback import Agent, Journal, tool
from nbfallback.simulator import call, fail, simulate

def until(name):
    Path(f"at-{name}").touch()
    while not Path(name).exists():
        time.sleep(0.01)

def note(to):
    with open("sent", "a") as file:
        print(to, file=file)
    return "delivered"

@tool(effect="write", approval=True)
def send(to: str):
    return note(to)

@tool(effect="write")
def post(to: str):
    return note(to)

@tool(effect="read")
def wait():
    until("go")

mailer = simulate(call("send", to="ada"), "The mail was {result}")
twice = simulate(call("send", to="ada"), call("send", to="bob"), "Both are out")
poster = simulate(call("wait"), call("post", to="{prompt}"), "Posted")
"""


def sent(folder):
    """Who has been written to, in order."""
    path = folder / "sent"
    return path.read_text().split() if path.exists() else []
