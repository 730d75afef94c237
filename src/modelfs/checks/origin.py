"""The Hub and the token, by one request with no retry."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from modelfs.checks import Check, failed
from modelfs.errors import Denied, ModelfsError, Offline, Unavailable
from modelfs.origins.http import CHECK_NETWORK, tls_context, unreachable
from modelfs.origins.hub_answers import SET_TOKEN, refusal
from modelfs.origins.hub_gate import Gate

if TYPE_CHECKING:
    import httpx2

_WELL_KNOWN = "openai-community/gpt2"
_TIMEOUT = 10


def check(gate: Callable[[], Gate] = Gate, repo: str | None = None) -> list[Check]:
    """Asks for a public repo's info, the one thing that every mirror serves."""
    untried = Check("token", "skipped", "the Hub was not reached")
    try:
        hub = gate()
        response = _ask(hub, repo or _WELL_KNOWN)
    except Offline:
        remedy = "unset HF_HUB_OFFLINE to fetch what is not cached"
        return [Check("origin", "warning", "offline mode is on", remedy), untried]
    except Denied as error:
        unread = Denied(error.cause, error.remedy or "check the file that HF_TOKEN_PATH names")
        return [Check("origin", "skipped", "the token is unusable"), failed("token", unread)]
    except ModelfsError as error:
        return [failed("origin", error), untried]

    reached = Check("origin", "ok", f"{hub.endpoint} answers")
    if response.is_success and "json" not in response.headers.get("Content-Type", ""):
        cause = f"what answers at {hub.endpoint} is not a Hub"
        return [failed("origin", Unavailable(cause, CHECK_NETWORK)), untried]
    if not response.is_success:
        refused = refusal(response.status_code, response.headers, content=False)
        if isinstance(refused, Denied) and response.status_code == 401:
            return [reached, failed("token", refused)]
        if isinstance(refused, Unavailable) or type(refused) is ModelfsError:
            return [failed("origin", refused), untried]
        if "X-Error-Code" not in response.headers:
            found = f"{hub.endpoint} answers {response.status_code} for {repo or _WELL_KNOWN}"
            remedy = "check HF_ENDPOINT, unless it is a mirror without that model"
            return [Check("origin", "warning", found, remedy), untried]
    if hub.token():
        return [reached, Check("token", "ok", "there is one, and the origin does not reject it")]
    found = "there is none, which is enough for public models"
    return [reached, Check("token", "ok", found, f"for gated and private ones, {SET_TOKEN}")]


def _ask(gate: Gate, repo: str) -> httpx2.Response:
    import httpx2  # the daemon starts without it

    url = f"{gate.endpoint}/api/models/{repo}"
    headers = gate.enter("api", url)
    try:
        return httpx2.get(
            url, headers=headers, timeout=_TIMEOUT, verify=tls_context(), follow_redirects=True
        )
    except httpx2.HTTPError as error:
        raise unreachable(url, error) from None
