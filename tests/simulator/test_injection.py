import pickle

import pytest

from nbfallback.errors import NbfallbackError, UsageError
from nbfallback.messages import Usage
from nbfallback.providers.model import check_ready, identity_of
from nbfallback.providers.registry import resolve_model
from nbfallback.simulator import inject, serve, simulate
from tests.simulator.talk import ask, failure, outcome

pytestmark = pytest.mark.anyio


async def test_an_early_fault_is_labelled_and_never_reaches_the_model():
    model = simulate("Fine.", name="live")
    error = await failure(inject(model, 429, retry_after=3))
    assert error.model == "sim/live"
    assert error.kind == "rate_limit"
    assert error.retry_after == 3
    assert error.injected is True
    assert "Injected" in str(error)
    assert model.request_count == 0


@pytest.mark.parametrize(
    ("fault", "text", "partial"),
    [("midstream", "a b c d e f g", "a b c d e"), ("midstream:after=2", "a b c", "a b"), ("midstream", "a", "a")],
)
async def test_a_cut_keeps_the_text_so_far(fault, text, partial):
    error = await failure(inject(simulate(text), fault))
    assert error.kind == "incomplete"
    assert error.partial_text == partial
    assert error.injected is True


async def test_a_retry_gets_the_real_answer():
    model = pickle.loads(pickle.dumps(inject("sim/echo", "flaky")))
    assert await outcome(model) == 503
    assert await ask(model) == await ask(resolve_model("sim/echo"))


async def test_the_model_s_own_error_is_not_called_injected():
    error = await failure(inject("sim/401", "midstream"))
    assert error.kind == "auth"
    assert error.injected is False


async def test_a_stall_over_a_real_client_lasts_as_long_as_its_timeout():
    with serve() as server:
        model = inject(resolve_model("openai-chat/ok", base_url=server.url, first_output_timeout=0.01), "stall")
        assert model.wrapped.first_output_timeout == 0.01
        assert await outcome(model) == "timeout"
        assert server.request_count() == 0
        assert not model.simulated


def test_spec_and_price_are_kept_and_identity_is_not():
    model = simulate("Fine.", price=2)
    once = inject(model, 429)
    assert once.spec == model.spec
    assert once.price(Usage(10**6)) == 2
    variants = [model, once, inject(model, 503), inject(model, 429, times=1), inject(inject(model, 503), 429)]
    assert len({str(identity_of(variant)) for variant in variants}) == len(variants)


@pytest.mark.parametrize("fault", ["midstream", "flaky", "429:rate=0.5"])
def test_a_key_is_needed_only_if_the_model_may_be_reached(fault):
    with serve() as server:
        model = resolve_model("openai/ok", base_url=server.url, api_key_name="UNSET_API_KEY")
        check_ready(inject(model, 429))
        with pytest.raises(NbfallbackError, match="UNSET_API_KEY"):
            check_ready(inject(model, fault))


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="Did you mean 'overloaded'"):
        inject("sim/ok", "overload")
    with pytest.raises(UsageError, match="one model or spec"):
        inject(["sim/ok"], 429)
