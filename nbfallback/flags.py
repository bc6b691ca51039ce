"""Flag parsing for the magics and the command line. A mistake is a `UsageError` with the nearest spelling."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from nbfallback.errors import UsageError
from nbfallback.text import did_you_mean


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **options})

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        # Looked for first: argparse would rather report what a mistyped flag has left missing.
        for word in () if self._subparsers else args or ():
            flag = word.partition("=")[0]
            if flag == "--":
                break
            if flag.startswith("--") and " " not in flag and flag not in self._option_string_actions:
                self._refuse(f"There is no flag {flag}.", did_you_mean(flag, self._option_string_actions))
        return super().parse_known_args(args, namespace)

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            choices = [str(choice) for choice in action.choices]
            self._refuse(f"{value!r} is not one of {', '.join(choices)}.", did_you_mean(str(value), choices))

    def error(self, message: str) -> NoReturn:
        self._refuse(f"{message[:1].upper()}{message[1:]}.", "")

    def _refuse(self, message: str, hint: str) -> NoReturn:
        raise UsageError(message + (hint or f" See `{self.prog} --help`."))
