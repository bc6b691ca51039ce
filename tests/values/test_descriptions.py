"""Whatever describes a tool is sent, and a tool that no call could satisfy is refused when it is made."""

import functools
import json
import re
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field

from nbfallback import Agent, UsageError, tool
from nbfallback.messages import ToolCall
from nbfallback.simulator import simulate


def spec_of(docstring):
    def price(city: str, rooms=1, idempotency_key: str = ""): ...

    price.__doc__ = docstring
    return tool(price, effect="read").spec


SECTIONS = [
    "W.",
    "W\nW.",
    "Args:\n    city: W.\n    rooms (W): W\n        W.",
    "Args:\n    city (str): W: W.\n\n        W.\n    town: W.\n    **more: W.",
    "Args:\n    city - W",
    "Args:\n    city: W.\nW.",
    "Returns:\n    W: W.",
    "Raises:\n    KeyError: W.",
    "Example:\n    >>> W\n    city: W",
    "Note: W.",
    "Parameters\n----------\ncity : {'W', 'W'}\n    W.\nrooms, floors : W\n    W.",
    "Parameters\n----------\nrooms : int, default W\n    W.",
    "Returns\n-------\nW\n    W.",
    "See Also\n--------\nW : W",
    ":param city: W.\n:type rooms: W\n:param rooms: W\n    W.",
    ":returns: W.\n:raises KeyError: W.",
    "@param city: W.\n@return: W.",
]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(SECTIONS), max_size=5), st.sampled_from(["\n", "\n\n"]))
def test_no_word_of_a_docstring_is_lost(sections, gap):
    numbers = iter(range(1000))
    docstring = re.sub(r"\bW\b", lambda _: f"word{next(numbers)}x", gap.join(["W.", *sections]))
    spec = spec_of(docstring)
    sent = spec.description + json.dumps(spec.parameters)
    assert [word for word in re.findall(r"word\d+x", docstring) if word not in sent] == []


@pytest.mark.parametrize(
    "parameters",
    [
        "Args:\n    city (str): Its name.\n    idempotency_key: Hidden.",
        "Parameters\n----------\ncity : str\n    Its name.",
        ":param city: Its name.\n:type city: str",
    ],
)
def test_a_parameters_text_is_sent_once_and_in_its_own_place(parameters):
    spec = spec_of(f"Find\na price.\n\n{parameters}")
    assert spec.description == "Find\n\na price."
    assert spec.parameters["properties"]["city"]["description"] == "Its name."


def test_sections_after_the_parameters_stay_in_the_description():
    spec = spec_of("Find.\n\nArgs:\n    city: Its name.\n\nReturns:\n    Euros.\n\nNever guess.")
    assert spec.description == "Find.\n\nReturns:\n    Euros.\n\nNever guess."


def test_annotations_objects_and_partials_describe_too():
    class Search:
        """Of the class."""

        def __call__(
            self, a: Annotated[str, "Of the text."], b: Annotated[int, Field(description="Of the field.")]
        ) -> Annotated[float, "Of the result."]:
            """Of the call.

            Args:
                b: Of the entry.
            """

    bound = functools.partial(Search())
    bound.__doc__ = "Of the partial."
    sent = repr(tool(bound, effect="read").spec)
    for what in ("class", "text", "field", "result", "call", "entry", "partial"):
        assert f"Of the {what}." in sent


def test_a_signature_that_cannot_be_called_is_refused_at_once():
    def price(city: str): ...

    class Shop:
        @tool(effect="read")
        def left(self): ...

    def with_schema(**schema):
        return tool(price, effect="read", parameters={"type": "object", **schema})

    def unwrapped(*args, **kwargs): ...

    for make, cause in [
        (lambda: tool(unwrapped, effect="read"), "functools.wraps"),
        (lambda: tool(functools.wraps(price)(lambda *args: None), effect="read"), "keyword argument 'city'"),
        (lambda: Agent("sim/ok", tools=[Shop.left]), "method with no object"),
        (lambda: with_schema(properties={"town": {}}, required=["town"]), "argument: 'city'"),
        (lambda: with_schema(properties={"city": {}}), "argument: 'city'"),
        (lambda: with_schema(properties={"city": {}, "n": {}}, required=["city"]), "keyword argument 'n'"),
    ]:
        with pytest.raises(UsageError, match=cause):
            make()


def test_a_call_that_the_provider_rejected_is_not_run():
    calls = []

    @tool(effect="write")
    def send():
        calls.append(1)

    run = Agent(simulate(ToolCall("", "send", rejected="bad syntax"), "{result}"), tools=[send]).run("go")
    assert (run.text, calls) == ("The call was rejected: bad syntax", [])
