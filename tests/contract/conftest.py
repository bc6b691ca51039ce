"""The journal's contract. These tests run on SQLite, and on PostgreSQL with `--postgres`."""

import itertools

import pytest

from nbfallback import Journal


@pytest.fixture
def new_place(request, tmp_path):
    """Makes the address of a journal that does not exist yet."""
    if request.config.getoption("--postgres"):
        return request.getfixturevalue("postgres").new_url
    numbers = itertools.count()

    def path():
        folder = tmp_path / f"place{next(numbers)}"
        folder.mkdir()
        return str(folder / "journal.db")

    return path


@pytest.fixture
def where(new_place):
    return new_place()


@pytest.fixture
def journal(where):
    return Journal(where)
