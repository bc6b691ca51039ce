"""An agent that emails whoever its prompt names last, in new words each time, as a real model would."""

import uuid
from pathlib import Path

from nbfallback import Agent, ToolError, tool
from nbfallback.simulator import call, simulate

SETUP = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tests.support.mail import Office
office = Office()
mailer, model, send = office.agent(), office.model, office.send
"""
"""A notebook's first cell."""


class Office:
    def __init__(self, effect="write", approval=False):
        self._outbox = Path("outbox").resolve()
        self.down_for = set()
        self.times_out = False

        def send(to: str, text: str, idempotency_key: str):
            if to in self.down_for:
                raise ToolError("mail server is down")
            with self._outbox.open("a") as file:
                print(to, file=file)
            if self.times_out:
                raise TimeoutError
            return f"sent to {to}"

        self.send = tool(send, effect=effect, approval=approval)
        self.model = simulate(_word_it, "{result}", name="mailer")

    def agent(self, **options):
        return Agent(self.model, tools=[self.send], **options)

    @property
    def sent(self):
        return self._outbox.read_text().split() if self._outbox.exists() else []


def _word_it(request):
    prompt = next(message.text for message in reversed(request.messages) if message.role == "user")
    return call("send", to=prompt.split()[-1], text=f"Hello. {uuid.uuid4().hex}")
