"""A request that was not sent, as `--dry-run` shows it."""

import json
from collections.abc import Iterator, Sequence

from nbfallback.messages import Image, Part, Request, Text, ToolCall, ToolResult
from nbfallback.render import style
from nbfallback.render.conversation import conversation, describe_image
from nbfallback.render.facts import Mark
from nbfallback.render.html import footer, header
from nbfallback.render.markdown import LONGEST


def mimebundle(request: Request, models: Sequence[str], notes: Sequence[str]) -> dict[str, str]:
    byline = f"for {style.printable(', then '.join(models))}" if models else ""
    size = sum(len(_text(part)) for message in request.messages for part in message.parts) + len(request.system or "")
    summary = f"Nothing was sent or written · {style.count(size, 'character')}"
    schemas = list(_schemas(request))
    folds = [style.fold(title, style.code_block(schema, 20_000)) for title, schema in schemas]
    html = style.frame(
        header(Mark("○", "Dry run", style.BLUE), byline),
        conversation(request.messages, request.system, LONGEST),
        style.div("margin:0 14px 8px", *folds) if folds else style.NOTHING,
        *(style.callout(style.BLUE, note) for note in notes),
        footer([summary], ""),
    )
    turns = [("system", request.system)] if request.system else []
    turns += [(message.role, "".join(map(_text, message.parts))) for message in request.messages]
    blocks = [f"{title}:\n{style.clip(text, LONGEST)}" for title, text in turns + schemas]
    return {"text/plain": "\n\n".join([f"○ Dry run {byline}", *blocks, *notes, summary]), "text/html": str(html)}


def _text(part: Part) -> str:
    match part:
        case Text(text) | ToolResult(content=text):
            return text
        case ToolCall():
            return f"\n{part.name}({part.arguments})"
        case Image():
            return f"\n{describe_image(part)}"
    return ""


def _schemas(request: Request) -> Iterator[tuple[str, str]]:
    for tool in request.tools:
        yield f"Tool {tool.name}", f"{tool.description}\n{json.dumps(tool.parameters, indent=2)}".strip()
    if request.output:
        yield f"Schema {request.output.name}", json.dumps(request.output.schema, indent=2)
