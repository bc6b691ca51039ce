"""Where a journal's file goes, and what kind of disk that is."""

import os
import re
import subprocess
import sys
from pathlib import Path

from nbfallback.errors import JournalError
from nbfallback.text import nearest_file

DEFAULT_FOLDER = ".nbfallback"
DEFAULT_PATH = Path(DEFAULT_FOLDER, "journal.db")

_NETWORK_TYPES = re.compile(r"nfs|cifs|smb|afp|afs|9p|v9fs|drvfs|virtiofs|vboxsf|lustre|gpfs|beegfs|ceph|gluster|fuse")


def create_file(path: Path) -> None:
    """Make an empty file that only its owner can read. A missing folder is taken for a typing mistake."""
    try:
        if path.parent.name == DEFAULT_FOLDER and path.parent.parent.is_dir():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            if not (ignore := path.with_name(".gitignore")).exists():
                ignore.write_text("*\n")
        if not path.parent.is_dir():
            raise JournalError(
                f"There is no folder {path.parent} for the journal.{nearest_file(path) or ' Create it.'}"
            )
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except FileExistsError:
        pass
    except OSError as error:
        cause = "its folder is read-only" if isinstance(error, PermissionError) else error.strerror
        raise JournalError(
            f"The journal {path} can't be created: {cause}. Choose another place with `journal=` or NBFALLBACK_JOURNAL."
        ) from error


def is_on_network_disk(path: Path) -> bool:
    """Whether another host may reach the file. When the mounts can't be read, the safe answer is yes."""
    if sys.platform == "win32":
        return path.drive.startswith("\\\\")  # resolving a path turns a mapped drive into its share
    try:
        mounts = _mounts()
    except (OSError, subprocess.SubprocessError):
        return True
    above = [(Path(point), kind) for point, kind in mounts if path.is_relative_to(point)]
    # Of two mounts on one point, the later hides the earlier.
    _, kind = max(reversed(above), key=lambda mount: len(mount[0].parts), default=(path, ""))
    return bool(_NETWORK_TYPES.search(kind))


def _mounts() -> list[tuple[str, str]]:
    if sys.platform != "linux":
        listing = subprocess.run(["/sbin/mount"], capture_output=True, text=True, check=True).stdout
        return re.findall(r" on (.+) \((\w+)", listing)
    rows = [line.split(" ") for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines()]
    return [(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), row[1]), row[2]) for row in rows]
