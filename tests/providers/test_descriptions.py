"""Whatever describes an output type or a tool reaches the model, on every protocol."""

import json
from enum import Enum
from inspect import Parameter, Signature
from itertools import count
from typing import Annotated, Literal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, create_model

from nbfallback import Agent, ModelError, tool
from tests.support.upstream import Upstream, refusal

SPECS = [
    "openai-responses/gpt-6-luna",
    "openai-chat/gpt-5.2",
    "azure/mine",
    "anthropic/claude-opus-5-6",
    "anthropic/claude-sonnet-4-20250514",
    "google/gemini-3.8-flash",
    "google/gemini-2.5-flash",
    "mistral/m",
    "deepseek/m",
    "groq/m",
    "openrouter/anthropic/claude-opus-5.6",
    "ollama/m",
    "bedrock/amazon.nova-pro-v1:0",
    "bedrock/us.anthropic.claude-opus-5-6",
]
LEAVES = st.sampled_from(["int", "text", "one choice", "enum", "tree"])
SHAPES = st.recursive(
    LEAVES,
    lambda inner: st.tuples(
        st.sampled_from(["list", "optional", "dict", "tuple", "union", "model", "model", "described"]),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=6,
)


class TypeMaker:
    """Builds the type that a shape stands for, and gives each describable place a description of its own."""

    def __init__(self):
        self.descriptions = []
        self._names = (f"Type{n}" for n in count())

    def describe(self):
        self.descriptions.append(f"rubric-{len(self.descriptions)}-end")
        return self.descriptions[-1]

    def model(self, fields):
        described = {f"field_{n}": (kind, Field(description=self.describe())) for n, kind in enumerate(fields)}
        return create_model(next(self._names), __doc__=self.describe(), **described)

    def leaf(self, shape):
        if shape == "enum":
            kind = Enum(next(self._names), {"a": "a", "b": "b"})
            kind.__doc__ = self.describe()
            return kind
        if shape == "tree":

            class Tree(BaseModel):
                parent: "Tree | None" = Field(description=self.describe())

            return Tree
        return {"int": int, "text": str, "one choice": Literal["only"]}[shape]

    def make(self, shape):
        if isinstance(shape, str):
            return self.leaf(shape)
        container, inner = shape
        if container == "model":
            return self.model([self.make(each) for each in inner])
        first = self.make(inner[0])
        if container == "described":
            return list[Annotated[first, Field(description=self.describe())]]
        if container == "union":
            return first | self.model([int])
        return {"list": list[first], "optional": first | None, "dict": dict[str, first], "tuple": tuple[first, int]}[
            container
        ]

    def tool(self, shapes):
        def work(**arguments):
            return "done"

        annotations = {
            f"in_field_{n}": Annotated[self.make(s), Field(description=self.describe())] for n, s in enumerate(shapes)
        }
        annotations["in_docstring"] = self.make(shapes[0])
        parameters = [Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind) for name, kind in annotations.items()]
        work.__signature__, work.__annotations__ = Signature(parameters), annotations
        work.__doc__ = (
            f"{self.describe()}\n\nArgs:\n    in_docstring: {self.describe()}\n\nReturns:\n    {self.describe()}"
        )
        return tool(work, effect="read")


def refs_with_siblings(node):
    if isinstance(node, dict):
        return ("$ref" in node and len(node.keys() - {"$defs"}) > 1) or refs_with_siblings(list(node.values()))
    return isinstance(node, list) and any(map(refs_with_siblings, node))


@pytest.fixture
def server():
    with Upstream(refusal(400)) as upstream:
        yield upstream


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    fields=st.lists(SHAPES, min_size=1, max_size=3), parameters=st.lists(SHAPES, max_size=2), is_record=st.booleans()
)
def test_every_description_is_in_every_request(server, fields, parameters, is_record):
    maker = TypeMaker()
    output = maker.make(("model" if is_record else "list", fields))
    tools = [maker.tool(parameters)] if parameters else []
    for spec in SPECS:
        with pytest.raises(ModelError):
            Agent(server.model(spec, api_key="a-key"), output=output, tools=tools, journal=":memory:").run("Go.")
        body = server.requests[-1].json
        assert [words for words in maker.descriptions if words not in json.dumps(body)] == [], spec
        enforced = body.get("text", {}).get("format") or body.get("response_format", {}).get("json_schema") or {}
        assert not (enforced.get("strict") and refs_with_siblings(enforced)), spec
        assert not (spec.startswith("google") and refs_with_siblings(body)), spec
