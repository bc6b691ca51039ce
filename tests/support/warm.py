"""Imports what every worker needs, once, in the process that they are forked from."""

import filelock  # noqa: F401

import nbfallback.agent
import nbfallback.simulator.server  # noqa: F401
from nbfallback import resolve_model, tool


@tool(effect="read")
def loads_pydantic(n: int): ...


resolve_model("openai-chat/unused", base_url="http://127.0.0.1:1/v1")
