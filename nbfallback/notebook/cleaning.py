"""Making a cell's text fit to send: with no secrets, and with nothing that differs from one kernel to the next."""

import os
import re
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator

from nbfallback.providers import keys

REDACTED = "[redacted]"

# A cell that has failed never assigned its variables, so its secrets have to be found in its text.
# Only the name is consumed, because what looks like its value may be the next name, as in `1, "password": "..."`.
_ASSIGNMENT = re.compile(
    r"""(?P<magic>%(?:set_)?env[ ]++)? (?<![\w-])(?P<name>[\w-]{1,80}+)
    (?= ["']?\]? (?:[ ]?:[ ]?str\b)? (?P<sign>[ ]{0,8}+[:=,][ ]{0,8}+ | [ ])
        (?: [rb]?(?P<quote>["'])(?P<quoted>[^\n]{1,2000}?)(?P=quote) | (?P<bare>[^\s"',;()]{1,300}+) ))""",
    re.VERBOSE,
)
_MAY_BE_SECRET = re.compile(r"key|token|auth|pwd", re.IGNORECASE)
_RANDOM_PART = re.compile(r"(?=[A-Za-z]{0,40}\d)[A-Za-z\d]{10}")
_KEY_BY_ITS_SHAPE = re.compile(
    r"""\b(?:sk-|gsk_|hf_|xai-|xox[abp]-|gh[opsu]_|github_pat_|glpat-|[sr]k_live_|AIza|A[KS]IA)
      (?=[\w-]{0,200}?[\dA-Z])[\w-]{16,}+
    | (?<=Bearer[ ])[\w.~+/=-]{12,}+
    | (?<![\w-])eyJ[\w-]{10,}+\.[\w-]{10,}+\.[\w-]++
    | -----BEGIN[A-Z ]{0,30}PRIVATE[ ]KEY-----[\w+/=\s\\]++""",
    re.VERBOSE,
)
_SHORTEST_SECRET = 6
"""A shorter one is hidden only where it is assigned, since other text could hold it by chance."""

_REWRITTEN_LINE = r"[^\r\n]*+\r.*+"
_REPLACEMENTS = [
    (r"\x1b\[[\d;?]{0,40}[A-Za-z]", ""),
    (r"(?<!\r)\r++\n", "\n"),
    (rf"(?m)^{_REWRITTEN_LINE}(?:\n++{_REWRITTEN_LINE})*+", "[a progress bar]"),
    (r"(?<= at )0x[0-9a-fA-F]{6,}+|\b0x(?:0000[0-9A-F]{12}|[57][0-9a-f]{11})\b", "0x…"),
    (r"(?<![^\s\"'(])[^\s\"'(]{0,300}?ipykernel_\d++[\\/]++\d++\.py", "<cell>"),
    (r"<ipython-input-\d++-\w++>|\bCell In\[\d++\]", "<cell>"),
    (r"The [\w.]++ extension is already loaded\. To reload it, use:\n.*+\n?", ""),
]


class Cleaner:
    """For the cells of one request. A secret that one of them spells out is hidden in them all."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._sources = "\n".join(sources)
        secrets = (self._sources[start:end] for start, end in _assigned_secrets(self._sources))
        self._secrets = {secret for secret in secrets if len(secret) >= _SHORTEST_SECRET}
        libraries = [sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")]
        folders = {os.path.expanduser("~"): "~", os.getcwd(): ".", **dict.fromkeys(libraries, "<python>")}
        self._temporary = tempfile.gettempdir()
        self._folders = {path: name for path, name in folders.items() if os.path.dirname(path) != path}
        roots = "|".join(map(re.escape, sorted([*self._folders, self._temporary], key=len, reverse=True)))
        self._path = re.compile(rf"(?<![\w.~-])(?P<root>{roots})(?![\w.-])(?P<rest>[\\/][^\s'\"<>,;:()\]]*+)?")

    def source(self, text: str) -> str:
        text = _KEY_BY_ITS_SHAPE.sub(REDACTED, keys.redact(keys.redact_error(text), self._secrets))
        kept, at = [], 0
        for start, end in _assigned_secrets(text):
            if start >= at:
                kept.append(text[at:start])
                at = end
        return REDACTED.join([*kept, text[at:]])

    def output(self, text: str) -> str:
        for pattern, replacement in _REPLACEMENTS:
            text = re.sub(pattern, replacement, text)
        return self._path.sub(self._lasting_path, self.source(text)).strip("\n").rstrip()

    def _lasting_path(self, path: re.Match[str]) -> str:
        """One that a cell spells out is the same on every run."""
        if path[0] in self._sources:
            return path[0]
        if path["root"] == self._temporary:
            return "<temporary path>"
        return self._folders[path["root"]] + (path["rest"] or "")


def _assigned_secrets(text: str) -> Iterator[tuple[int, int]]:
    """Where each starts and ends."""
    for found in _ASSIGNMENT.finditer(text):
        if _is_secret(found):
            yield found.span("quoted" if found["quoted"] else "bare")


def _is_secret(assignment: re.Match[str]) -> bool:
    """A plain value under a secret's name is one. Where it may be code or another word, it must also look random."""
    name, value = assignment["name"].replace("-", "_"), assignment["quoted"] or assignment["bare"]
    names_a_variable = value.isidentifier() and value.isupper() and keys.is_secret_name(value)
    if names_a_variable or value.startswith(("$", "{", REDACTED)):
        return False
    is_plain_value = assignment["magic"] or (assignment["quoted"] and assignment["sign"].strip() in (":", "="))
    if keys.is_secret_name(name) and is_plain_value:
        return True
    may_be_secret = keys.is_secret_name(name) or _MAY_BE_SECRET.search(name)
    return bool(may_be_secret and keys.looks_random(value) and _RANDOM_PART.search(value))
