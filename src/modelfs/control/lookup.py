"""What a request's path leads to, for the client that sent it."""

from dataclasses import dataclass

from modelfs import names
from modelfs.cache.catalog import Revision
from modelfs.control.server import Client
from modelfs.errors import BadInput, NotFound
from modelfs.listing import Item
from modelfs.tree.place import Place, TreePath
from modelfs.tree.root import Tree
from modelfs.tree.store_names import StoreNames


@dataclass(frozen=True)
class Target:
    place: Place
    revision: Revision
    path: str  # below the revision's folder
    files: list[Item]  # the file, or all in the folder
    is_file: bool


def require_trust(tree: Tree, client: Client, what: str) -> None:
    if not client.trusted:
        raise tree.access.refusal(what)


def require_model(place: Place) -> None:
    if not place.name:
        raise BadInput(
            "this folder is not a model", "name one as OWNER/NAME or OWNER/NAME@REVISION"
        )


def open_store(tree: Tree, client: Client, path: TreePath) -> StoreNames:
    if not path[1:]:
        raise BadInput("this names no store", "write s3://BUCKET/KEY or its path in the mount")
    store = tree.objects.store(path[1])
    tree.require(client.trusted or not store.settings.private)
    return store


async def find(tree: Tree, client: Client, path: TreePath, *, local: bool = False) -> Target:
    """A path that names no revision means the default branch."""
    if path[:1] == (names.ENGINES,):
        raise BadInput("this takes a model, not an engine")
    if path[:1] == (names.STORES,):
        if local:
            raise BadInput("this takes a model of the Hub, not an object of a store")
        open_store(tree, client, path)
        snapshot = await tree.objects.snapshot(path)
        return Target(Place(path), snapshot, "", tree.listing(snapshot).files, is_file=False)
    found = await tree.walk(path, local=local)
    require_model(found.place)
    if not found.place.revision:
        found = await tree.walk((*path[:-1], f"{path[-1]}@{names.DEFAULT_REV}"), local=local)
    revision = found.place.revision
    assert revision
    tree.require(client.trusted or not revision.restricted)
    listing, number = tree.listing(revision), tree.number(revision, found.rest)
    item, is_file = listing.items[number], not listing.is_folder(number)
    return Target(found.place, revision, item.path, listing.below(number), is_file)


async def find_all(tree: Tree, client: Client, path: TreePath) -> list[Target]:
    """As `find`, but with no network, and no revision means all that the host knows."""
    place = (await tree.walk(path, local=True)).place
    require_model(place)
    if place.revision:
        return [await find(tree, client, path, local=True)]
    if not (revisions := tree.cache.catalog.named(place.name)):
        raise NotFound("the host knows no such model", "see modelfs ls")
    return [Target(place, revision, "", [], is_file=False) for revision in revisions]
