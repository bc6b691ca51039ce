"""A refusal of one request's content is `filtered`, and a refusal of the key or of permission is `auth`."""

import pandas as pd
import pytest

from nbfallback import Agent, ModelError
from tests.support.asking import error_from
from tests.support.upstream import DONE, Upstream, answer, stream, whole
from tests.support.vendors import PROTOCOLS, provider_of

pytestmark = pytest.mark.anyio


def envelope(message, **fields):
    return {"error": {"code": 403, "message": message, **fields}}


CONTENT_REFUSALS = {
    "openrouter moderation": envelope('m requires moderation on OpenAI. Your input was flagged for "violence"'),
    "openrouter flagged input": envelope("no", metadata={"flagged_input": "My account was suspended"}),
    "openrouter error type": envelope("no", metadata={"error_type": "content_policy_violation"}),
    "openrouter upstream": envelope("Provider returned error", metadata={"raw": "Content violates usage guidelines."}),
    "openrouter injection": envelope("Request blocked: prompt injection patterns detected"),
    "openrouter sensitive data": envelope("Request blocked by content filter: [IP address]"),
    "openrouter as anthropic": {
        "type": "error",
        "error": {"type": "permission_error", "message": "Request blocked: prompt injection patterns detected"},
    },
    "azure filter": envelope("no", innererror={"code": "ResponsibleAIPolicyViolation"}),
    "azure gateway": {"error": {"statusCode": 403, "message": "Request failed content safety check."}},
    "xai": {"code": "permission_denied", "error": "Content violates usage guidelines. Failed check: SAFETY_CHECK"},
    "litellm guardrail": envelope({"error": "Violated guardrail policy"}),
    "firewall": envelope("Your request was blocked by this site's web application firewall (WAF)."),
}
KEY_REFUSALS = {
    "no reason": envelope("Forbidden"),
    "model": envelope("Project `p` does not have access to model `omni-moderation-latest`"),
    "resource": envelope("Your API key does not have permission to use that resource.", type="permission_error"),
    "region": envelope("Country, region, or territory not supported"),
    "key limit": envelope("Key limit exceeded (monthly limit)"),
    "key restriction": envelope("Requests to this API are blocked.", status="PERMISSION_DENIED"),
    "network rule": envelope("Access denied due to Virtual Network/Firewall rules."),
    "address": envelope("Your IP address was blocked by the firewall."),
    "guardrail permission": envelope("Your team does not have permission to modify guardrails."),
    "suspension": envelope("Your account has been suspended because its content violates our policies."),
}
FIREWALL_PAGE = b"""<!DOCTYPE html><html><head><title>Attention Required! | Cloudflare</title></head><body>
<p>Several actions could trigger this block, including submitting a certain word or phrase.</p></body></html>"""


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("name", CONTENT_REFUSALS)
async def test_refused_content_is_filtered(name, status):
    error = await error_from(whole(status, CONTENT_REFUSALS[name]))
    assert error.kind == "filtered"
    assert error.http_status == status


@pytest.mark.parametrize("vendor", PROTOCOLS, ids=provider_of)
@pytest.mark.parametrize("name", CONTENT_REFUSALS)
async def test_refused_content_is_filtered_inside_a_200(name, vendor):
    error = await error_from(stream(CONTENT_REFUSALS[name], DONE), vendor.spec)
    assert error.kind == "filtered"


async def test_a_firewalls_page_is_read_beyond_its_title():
    error = await error_from(whole(403, FIREWALL_PAGE, {"content-type": "text/html"}))
    assert error.kind == "filtered"
    assert error.message == "Attention Required! | Cloudflare"


@pytest.mark.parametrize("name", KEY_REFUSALS)
async def test_a_refused_key_or_permission_is_auth(name):
    assert (await error_from(whole(403, KEY_REFUSALS[name]))).kind == "auth"
    assert (await error_from(stream(KEY_REFUSALS[name], DONE))).kind == "auth"


async def test_an_outage_of_the_filter_is_still_an_outage():
    error = await error_from(whole(503, {"error": {"message": "Request failed content safety check."}}))
    assert error.kind == "overloaded"


def map_with_one_row_refused(refusal):
    def script(request):
        return refusal if b"row 3" in request.body else answer("fine")

    rows = pd.DataFrame({"n": range(8)})
    with Upstream(script) as server:
        return Agent(server.model(), journal="runs.db").map(rows, "Read row {n}", jobs=1)


@pytest.mark.parametrize(
    "refusal",
    [
        whole(403, CONTENT_REFUSALS["openrouter moderation"]),
        whole(403, FIREWALL_PAGE),
        stream(CONTENT_REFUSALS["openrouter injection"], DONE),
    ],
    ids=["status", "page", "stream"],
)
def test_refused_content_fails_only_its_row(refusal):
    table = map_with_one_row_refused(refusal)
    others = table.drop(index=3)
    assert table["status"][3] == "failed"
    assert "403 filtered" in table["error"][3]
    assert list(others["text"]) == ["fine"] * 7


def test_a_refused_key_still_stops_the_batch():
    with pytest.raises(ModelError, match="403 key refused"):
        map_with_one_row_refused(whole(403, KEY_REFUSALS["resource"]))
