"""`pins` in the config."""

import json
from types import SimpleNamespace

import trio
import trio.testing

from modelfs import repo_lists
from modelfs.cache.index import Index
from modelfs.control import messages
from modelfs.control.pins import Pins
from modelfs.errors import Unavailable
from tests.support.hub import Hang
from tests.support.readers import content, eventually
from tests.support.recipes import recipe


def commit(hub, name, seed=0):
    return hub.commit(name, {"config.json": b"{}", "model.safetensors": content(99, (name, seed))})


def states(fs):
    return [pin["state"] for pin in fs.json("status")["pins"]]


def pinned(fs):
    return {model["repo"]: model["commit"] for model in fs.json("ls") if model["pinned"]}


def start_with(fs, *pins):
    fs.config = f"pins = {json.dumps(pins)}\n{recipe('upper')}"
    fs.restart()
    eventually(lambda: states(fs) == ["pinned"] * len(pins))


def test_a_host_is_ready_at_once_and_warms_itself_after_an_outage(hub, mount):
    commits = {name: commit(hub, name) for name in ("acme/a", "acme/b")}
    outage = hub.fault("any", Hang())
    fs = mount(config='pins = ["acme/a", "acme/b"]\nopen_timeout = "0.3s"')
    eventually(lambda: all(pin["error"] for pin in fs.json("status")["pins"]))
    assert "0 of 2 pinned" in fs.cli("status").stdout
    outage.clear()
    eventually(lambda: states(fs) == ["pinned", "pinned"])
    assert pinned(fs) == commits and hub.sent("model.safetensors") == 2 * 99

    hub.stop()
    fs.restart()
    eventually(lambda: states(fs) == ["pinned", "pinned"])


def test_a_pin_that_fails_says_why_and_holds_no_other_up(hub, mount):
    quantised = {"m-Q4_0.gguf": b"4", "m-Q8_0.gguf": b"8"}
    hub.commit("acme/which", quantised)
    hub.commit("acme/chosen", quantised)
    chosen = '{ target = "acme/chosen", include = "*Q8*" }'
    fs = mount(config=f'pins = ["acme/absent", "acme/which", {chosen}]')
    eventually(lambda: states(fs) == ["failing", "failing", "pinned"])
    absent, which, _ = fs.json("status")["pins"]
    assert "no such repo" in absent["error"] and "set include to" in which["error"]
    assert (hub.sent(), hub.sent("m-Q8_0.gguf")) == (1, 1)
    assert "acme/absent: the Hub has no such repo" in fs.cli("doctor").stdout


def test_a_pin_goes_with_its_line_unless_a_user_made_it_too(hub, mount):
    names = [f"acme/{name}" for name in ("before", "after", "twice", "gone")]
    for name in names:
        commit(hub, name)
    fs = mount()
    fs.cli("pin", "acme/before")
    start_with(fs, *names, "acme/twice@main", "/engines/by-name/upper/acme/gone/main")
    fs.cli("pin", "acme/after")
    assert sorted(pinned(fs)) == sorted(names) and fs.json("engine", "ls")[0]["pinned"]

    hub.stop()
    start_with(fs, "acme/twice@main")
    assert sorted(pinned(fs)) == ["acme/after", "acme/before", "acme/twice"]
    [engine] = fs.json("engine", "ls")
    assert (engine["state"], engine["pinned"]) == ("built", False)
    assert (fs.model("acme/gone") / "config.json").read_bytes() == b"{}"


def test_a_pin_still_goes_with_its_line_after_a_lost_index(hub, mount):
    for name in ("acme/a", "acme/b"):
        commit(hub, name)
    fs = mount(start=False, kept=True)
    start_with(fs, "acme/a", "acme/b")
    for file in fs.cache.glob("index.db*"):
        file.unlink()
    fs.replace()
    fs.reload('pins = ["acme/b"]')
    eventually(lambda: states(fs) == ["pinned"])
    assert list(pinned(fs)) == ["acme/b"]


def test_a_pin_follows_a_refreshed_branch_at_the_next_start(hub, mount):
    commit(hub, "acme/a")
    fs = mount(start=False)
    start_with(fs, "acme/a")
    newer = commit(hub, "acme/a", 1)
    fs.cli("refresh", "acme/a")
    start_with(fs, "acme/a")
    assert [model["commit"] for model in fs.json("ls") if model["pinned"]] == [newer]
    fs.cli("unpin", "acme/a")
    assert (states(fs), pinned(fs)) == (["unpinned"], {})


def test_a_reload_drops_the_pin_under_way_and_takes_up_the_new_list(tmp_path):
    config = SimpleNamespace(pins=repo_lists.pins(["acme/done", "acme/down", "acme/stuck"]))
    cache = set()

    async def ask(request, client):
        name = "/".join(request.path[1:]).partition("@")[0]
        if isinstance(request, messages.Unpin):
            return cache.discard(name)
        if name == "acme/down":
            raise Unavailable("down")
        await trio.sleep(1e9 if name == "acme/stuck" else 0)
        pins.note_pin(client, f"{name}@{'0' * 40}", name in cache)
        cache.add(name)
        return messages.Fetched(name, "0" * 40, [], True)

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pins.run, ask)
            await trio.testing.wait_all_tasks_blocked()
            assert [pin.state for pin in pins.report()] == ["pinned", "failing", "fetching"]
            config.pins = repo_lists.pins(["acme/new"])
            pins.reload()
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()

    index = Index(tmp_path)
    try:
        pins = Pins(config, SimpleNamespace(index=index, catalog=None))
        trio.run(main)
    finally:
        index.close()
    assert cache == {"acme/new"}
