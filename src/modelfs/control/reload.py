"""`reload`."""

import logging
from contextlib import suppress

from modelfs.control import messages
from modelfs.control.lookup import require_trust
from modelfs.control.pins import Pins
from modelfs.control.server import Client
from modelfs.errors import BadInput, Denied
from modelfs.origins.hub_gate import clean_token
from modelfs.settings import Settings
from modelfs.tree.root import Tree
from modelfs.tree.store_privacy import close_private_stores

log = logging.getLogger(__name__)


def reload(
    tree: Tree,
    settings: Settings,
    pins: Pins,
    request: messages.Reload,
    client: Client,
) -> messages.Reloaded:
    """All or nothing."""
    require_trust(tree, client, "reload the settings")
    try:
        token = None if request.token is None else clean_token(request.token)
        applied, waiting = settings.reload()
    except (BadInput, Denied) as error:
        log.error("not reloaded: %s", error)
        raise BadInput(f"{error.cause} (the earlier settings stay)", error.remedy) from None
    close_private_stores(settings.config, tree.cache.catalog, tree.engines.registry)
    if token is not None and tree.hub.gate.replace_credential(token):
        applied.append("token")
    tree.cache.budget.resize(settings.config.limit, settings.config.min_free)
    with suppress(OSError):  # on a read-only disk
        tree.engines.cap.trim()
    pins.reload()
    tree.resolver.forget_misses()
    tree.objects.forget_misses()
    tree.engine_tree.forget_links()
    log.info("reloaded; changed: %s", ", ".join(applied) or "nothing")
    if waiting:
        log.warning("these take effect at the next restart: %s", ", ".join(waiting))
    return messages.Reloaded(applied, waiting)
