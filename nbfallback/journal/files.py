"""Where a journal's file goes, and what kind of disk that is."""

import os
import re
import subprocess
import sys
from pathlib import Path

from nbfallback.errors import JournalError, UsageError, did_you_mean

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
            raise JournalError(f"There is no folder {path.parent} for the journal.{nearest(path) or ' Create it.'}")
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except FileExistsError:
        pass
    except OSError as error:
        cause = "its folder is read-only" if isinstance(error, PermissionError) else error.strerror
        raise JournalError(
            f"The journal {path} can't be created: {cause}. Choose another place with `journal=` or NBFALLBACK_JOURNAL."
        ) from error


def nearest(path: Path) -> str:
    """Offer the existing name that is nearest to the first part of `path` that does not exist."""
    while not path.parent.is_dir() and path != path.parent:
        path = path.parent
    try:
        names = [name for name in os.listdir(path.parent) if not name.endswith(("-wal", "-shm", "-live"))]
    except OSError:
        return ""
    return did_you_mean(path.name, names)


def refuse_slip(where: str) -> str:
    """For a path that was typed. A new journal knows nothing of the old one's writes, so a slip would repeat them."""
    path = Path(os.path.expanduser(where))
    if path.suffix and not os.path.exists(path) and os.path.isdir(path.parent):
        for other in path.parent.iterdir():
            if other.suffix == path.suffix and _is_slip(path.stem, other.stem):
                raise UsageError(
                    f"There is no journal {where}. Did you mean {other.name!r}? "
                    "To start a new one under so close a name, create it first as an empty file."
                )
    return where


def _is_slip(typed: str, meant: str) -> bool:
    """One letter wrong, missing or swapped in a word. `day1` and `day2`, or `team_a` and `team_b`, are meant."""
    ours, theirs = (re.split(r"([a-z]{3,})", name.lower()) for name in (typed, meant))
    if len(ours) != len(theirs) or ours[::2] != theirs[::2]:
        return False
    words = [(a, b) for a, b in zip(ours[1::2], theirs[1::2], strict=True) if a != b]
    return len(words) == 1 and max(map(len, words[0])) > 3 and bool(_shortened(words[0][0]) & _shortened(words[0][1]))


def _shortened(word: str) -> set[str]:
    return {word[:at] + word[at + 1 :] for at in range(len(word) + 1)}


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
