"""Where a cell's flags end and its prompt begins, also in a cell that was wrapped or pasted."""

import re
from difflib import get_close_matches

from nbfallback.errors import UsageError
from nbfallback.flags import Parser
from nbfallback.flags.line import retyped
from nbfallback.text import INVISIBLE, as_typed, clip

_MAGIC_NAME = re.compile(rf"(?:\s|{INVISIBLE})*+(?P<name>[%％]\S{{1,30}}+)[^\S\n]*+")
_LOOKS_LIKE_A_MODEL = re.compile(r"[\w.-]+/\S+")


def mend_magic_name(lines: list[str]) -> list[str]:
    """An input transformer. IPython does not find a magic whose name ends in a no-break space, or holds wide signs."""
    found = _MAGIC_NAME.match(lines[0])
    if found is None or (name := as_typed(found["name"])) not in ("%%agent", "%agent", "%journal"):
        return lines
    return [f"{name} {lines[0][found.end() :]}", *lines[1:]]


def split_cell(parser: Parser, line: str, body: str) -> tuple[str, str]:
    """The flags and the prompt. Lines of flags at the top of the body belong to the first line."""
    flag_lines, lines = [line], body.split("\n")
    taken = 0
    for text in lines:
        is_continued = _without_backslash(flag_lines[-1]) != flag_lines[-1].rstrip()
        if _starts_with_flag(parser, text) or (is_continued and _LOOKS_LIKE_A_MODEL.match(text.strip())):
            flag_lines[-1:] = [_without_backslash(flag_lines[-1]), text.strip()]
        elif as_typed(text.strip()[:100]).strip():
            break
        taken += 1
    prompt = lines[taken:] if len(flag_lines) > 1 else lines
    return " ".join(flag_lines), "\n".join(prompt)


def _without_backslash(line: str) -> str:
    return line.rstrip().removesuffix("\\")


def _starts_with_flag(parser: Parser, line: str) -> bool:
    """A misspelt flag counts, so that it is reported. A list's `- item` and SQL's `-- comment` do not."""
    words = [retyped(word).partition("=")[0] for word in line[:500].split()]
    words = [word for word in words if word]
    if len(words) > 1 and _LOOKS_LIKE_A_MODEL.fullmatch(words[0]):
        return words[1] in parser.spellings
    if not words or words[0] in parser.spellings:
        return bool(words)
    lacks_a_dash = f"-{words[0]}" in parser.spellings and words[0].startswith("-")
    is_misspelt = line.lstrip().startswith("--") and get_close_matches(words[0], parser.spellings, cutoff=0.8)
    return bool(lacks_a_dash or is_misspelt)


def refuse_flags_at_the_end(parser: Parser, body: str) -> None:
    """A last line that is no more than a flag was hardly meant for the model, unless it continues a shell command."""
    prompt = body.rsplit("\n", 2)
    if len(prompt) < 2 or prompt[-1][:1].isspace() or prompt[-2].endswith("\\"):
        return
    words = prompt[-1].split()
    if 1 <= len(words) <= 2 and retyped(words[0]).partition("=")[0] in parser.spellings:
        raise UsageError(
            f"The prompt ends in the flag {clip(prompt[-1], 60)}. Move it to the first line or, to send it as text, "
            "put it in backticks."
        )
