import pytest

from nbfallback.simulator import call, serve, simulate, think


@pytest.fixture
def server():
    def booking():
        first = [think("Two cities."), "Checking ñ猫🙂.", call("price", city="Oslo"), call("price", city="San José")]
        return simulate(first, "They cost {results}.")

    with serve(booking=booking(), primary="ok", backup="echo") as server:
        yield server
