"""The `nbfallback` command. Results go to standard output, and all else to standard error.

Exit status: 0 done, 1 failed, 2 a mistake in the command, 130 interrupted.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from nbfallback.cli.arguments import parse
from nbfallback.cli.terminal import note
from nbfallback.errors import NbfallbackError, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        module, _, function = arguments.handler.partition(":")
        getattr(import_module(f"nbfallback.cli.{module}"), function)(arguments)
    except NbfallbackError as error:
        note(f"nbfallback: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        note("nbfallback: interrupted. The same command continues from the last record.")
        return 130
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # that one is just `| head`
            note(f"nbfallback: {error}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
