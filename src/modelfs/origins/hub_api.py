"""The Hub's API, through huggingface_hub. These calls block, and run in worker threads."""

import time
from importlib.metadata import version
from typing import Any

import httpx2
from huggingface_hub import HfApi, constants, set_client_factory
from huggingface_hub.hf_api import RepoFile

from modelfs import names
from modelfs.config import Config
from modelfs.digest import MAX_SIZE, Digest
from modelfs.errors import Corrupt, Unavailable
from modelfs.listing import MAX_FILES, MAX_ITEMS, Item, Listing
from modelfs.origins.http import CHECK_NETWORK, tls_context, unreachable
from modelfs.origins.hub_answers import Head, refusal
from modelfs.origins.hub_gate import Gate
from modelfs.origins.retry import Patience, back_off


class Api:
    def __init__(self, gate: Gate, config: Config) -> None:
        constants.HF_HUB_DISABLE_TELEMETRY = True
        self._gate = gate
        client = _Client(gate, config)
        set_client_factory(lambda: client)
        # The client adds the token, since it alone knows where each request really goes.
        self._api = HfApi(token=False, library_name="modelfs", library_version=version("modelfs"))

    def head(self, name: str, rev: str) -> Head:
        try:
            info = self._api.model_info(name, revision=rev)
            valid = names.is_repo_id(info.id) and names.is_commit(info.sha or "")
        except ValueError, LookupError, TypeError, AttributeError:
            valid = False
        if not valid or info.sha is None:
            raise Unavailable("the Hub's answer is not model info", CHECK_NETWORK)
        # A mirror that does not say may have answered because of our token.
        unsure = info.private is None and bool(self._gate.token())
        modified = info.last_modified.timestamp() if info.last_modified else time.time()
        return Head(info.id, info.sha, bool(info.private or info.gated or unsure), modified)

    def ref_names(self, repo: str) -> list[str]:
        try:
            refs = self._api.list_repo_refs(repo)
        except ValueError, LookupError, TypeError, AttributeError:
            raise Unavailable("the Hub's answer is not a list of refs", CHECK_NETWORK) from None
        return [str(ref.name) for ref in (*refs.branches, *refs.tags)]

    def listing(self, repo: str, commit: str) -> Listing:
        files = []
        try:
            tree = self._api.list_repo_tree(repo, revision=commit, recursive=True)
            for count, entry in enumerate(tree):
                if isinstance(entry, RepoFile):
                    files.append(_item(entry))
                if len(files) > MAX_FILES or count > MAX_ITEMS:
                    raise Corrupt(f"over {MAX_FILES:,} files, the most that modelfs takes")
            return Listing(files)
        except Corrupt as error:
            found = error.cause
        except ValueError, LookupError, TypeError, AttributeError:
            found = "entries that are not those of a tree"
        raise Corrupt(f"the Hub's listing was refused: it has {found}", "check HF_ENDPOINT")


def _item(file: RepoFile) -> Item:
    size = file.lfs.size if file.lfs else file.size
    if type(size) is not int or size < 0:
        raise Corrupt("an invalid size")
    if size > MAX_SIZE:
        raise Corrupt(f"a file over {MAX_SIZE >> 40} TiB, the most that modelfs takes")
    hexdigest = file.lfs.sha256 if file.lfs else file.blob_id
    if set(hexdigest) == {"*"}:  # a gated repo, listed without access
        return Item(file.path, size)
    return Item(file.path, size, Digest.of("sha256" if file.lfs else "git", hexdigest, size))


class _Client(httpx2.Client):
    """Retries each page itself and raises our errors, so the library's long sleeps never run."""

    def __init__(self, gate: Gate, config: Config) -> None:
        super().__init__(follow_redirects=True, verify=tls_context())
        self._gate = gate
        self._config = config

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        patience = Patience(self._config.open_timeout, self._config.read_timeout)
        failures = 0
        while True:
            try:
                timeout = max(0.1, min(patience.left(), self._config.stall_timeout))
                request.extensions["timeout"] = httpx2.Timeout(timeout).as_dict()
                return self._try(request, options)
            except Unavailable as error:
                failures += 1
                delay = max(error.retry_after, back_off(failures))
                if patience.left(error) < delay:
                    raise
                time.sleep(delay)

    def _try(self, request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
        request.headers.pop("Authorization", None)
        request.headers.update(self._gate.enter("api", str(request.url)))
        try:
            response = super().send(request, **options)
        except httpx2.HTTPError as cause:
            raise unreachable(str(request.url), cause) from None
        if not response.is_success:
            error = refusal(response.status_code, response.headers, content=False)
            raise self._gate.note("api", error)
        return response
