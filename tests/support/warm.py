"""Imports what every worker needs, once, in the process that they are forked from."""

import IPython.core.interactiveshell  # noqa: F401

import nbfallback.agent
import nbfallback.providers.http
import nbfallback.providers.remote
import nbfallback.providers.wire.openai_chat
import nbfallback.simulator.server  # noqa: F401
from nbfallback import tool


@tool(effect="read")
def loads_pydantic(n: int): ...
