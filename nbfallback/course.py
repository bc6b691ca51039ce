"""The course that ships with the package, and copying it out for a learner."""

from pathlib import Path

from nbfallback.errors import UsageError

_PACKAGE = Path(__file__).parent


def course_folder() -> Path:
    """Inside an installed package, or beside the package in a checkout."""
    shipped = _PACKAGE / "notebooks"
    return shipped if shipped.is_dir() else _PACKAGE.parent / "notebooks"


def copy_course(target: Path) -> dict[str, str]:
    """Copy the files that are missing, and say what became of each. No file is ever overwritten."""
    fates = {}
    try:
        target.mkdir(parents=True, exist_ok=True)
        for source in sorted(course_folder().iterdir()):
            if not source.is_file() or source.name.startswith(".") or source.name == "nbval.cfg":
                continue
            copy, content = target / source.name, source.read_bytes()
            try:
                with copy.open("xb") as file:
                    file.write(content)
                fates[source.name] = "copied"
            except FileExistsError:
                same = copy.is_file() and copy.read_bytes() == content
                fates[source.name] = "already there" if same else "kept, with your changes"
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"The course can't be copied to {target}: {cause}. Choose another folder.") from None
    return fates
