"""The commands for a workshop."""

import os
import shlex
from argparse import Namespace
from pathlib import Path

from nbfallback.cli.terminal import write


def serve(arguments: Namespace) -> None:
    from nbfallback.simulator.server import serve_forever

    serve_forever(arguments.port, lambda text: write(f"{text}\n"))


def workshop(arguments: Namespace) -> None:
    from nbfallback.course import copy_course

    folder = Path(os.path.expanduser(arguments.folder))
    for name, fate in copy_course(folder).items():
        write(f"{name}: {fate}\n")
    write(f"Open it with: jupyter lab {shlex.quote(str(folder))}\n")
