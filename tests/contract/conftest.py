"""The journal's contract. These tests run on SQLite, and on PostgreSQL with `--postgres`."""

import pytest

from nbfallback import Journal


@pytest.fixture
def new_place(request, tmp_path):
    """Makes the address of a journal that does not exist yet."""
    places = []

    def make():
        if request.config.getoption("--postgres"):
            places.append(request.getfixturevalue("postgres").new_url())
        else:
            folder = tmp_path / f"place{len(places)}"
            folder.mkdir()
            places.append(str(folder / "journal.db"))
        return places[-1]

    yield make
    # A paused run keeps its tools, and a test's tools may keep its journal. The server allows only so many connections.
    for place in places:
        Journal(place).close()


@pytest.fixture
def where(new_place):
    return new_place()


@pytest.fixture
def journal(where):
    return Journal(where)
