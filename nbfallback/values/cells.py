"""A notebook's cell as a part of a prompt. It can be read back, so that any view of a run can list what was sent."""

from typing import NamedTuple

from nbfallback.messages import Message, Text
from nbfallback.text import one_line, plural, well_formed

ASK_FOR_FIX = "Fix this notebook cell's error:"
"""How the prompt of `%agent fix` starts."""
MOST_LISTED = 9
_OPENING, _CLOSING = "\n\n<notebook_cell>\n<source>\n", "\n</notebook_cell>"


class SentCell(NamedTuple):
    source: str
    output: str = ""
    error: str = ""

    def as_part(self) -> Text:
        sections = {"output": self.output, "error": self.error}
        rest = "".join(f"\n<{tag}>\n{text}\n</{tag}>" for tag, text in sections.items() if text)
        return Text(well_formed(f"{_OPENING}{self.source}\n</source>{rest}{_CLOSING}"))

    def describe(self) -> str:
        contents = [plural(self.source.count("\n") + 1, "line")]
        contents += [name for name, text in {"its output": self.output, "its error": self.error}.items() if text]
        return f"{one_line(self.source, 60)} ({', '.join(contents)})"


def describe_cells(cells: list[SentCell]) -> str:
    lines = [f"• {cell.describe()}" for cell in cells]
    if len(lines) > MOST_LISTED:
        lines[1 : 2 - MOST_LISTED] = [f"… {plural(len(lines) - MOST_LISTED + 1, 'more cell')}"]
    return "\n".join([f"Sent {plural(len(cells), 'cell')} of the notebook:", *lines])


def cells_in(prompt: Message) -> list[SentCell]:
    texts = [part.text for part in prompt.parts[1:] if isinstance(part, Text)]
    return [_read(text) for text in texts if text.startswith(_OPENING) and text.endswith(_CLOSING)]


def _read(text: str) -> SentCell:
    rest, error = _split_off(text.removeprefix(_OPENING).removesuffix(_CLOSING), "error")
    rest, output = _split_off(rest, "output")
    return SentCell(rest.removesuffix("\n</source>"), output, error)


def _split_off(text: str, tag: str) -> tuple[str, str]:
    """What comes before the section that ends the text, and that section."""
    if not text.endswith(f"\n</{tag}>"):
        return text, ""
    before, _, section = text.removesuffix(f"\n</{tag}>").rpartition(f"\n<{tag}>\n")
    return before, section
