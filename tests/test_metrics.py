"""The metrics of a real daemon, and the dashboard and the rules that read them."""

import errno
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import trio
import yaml

from modelfs.errors import BadInput
from modelfs.telemetry import metrics as declared
from modelfs.telemetry.exporter import Exporter
from modelfs.telemetry.settings import parse_address
from tests.support.hub import Flip, Hang, Status
from tests.support.readers import MIB, content, eventually, fails, python, settled
from tests.support.recipes import add, recipe
from tests.support.telemetry import Metrics, load

DOCS = Path(__file__).parent.parent / "docs"
RULES = DOCS / "monitoring/alerts.yml"
SIZE = 6 * MIB
TOKEN = "hf_granted"


@pytest.fixture
def metrics(hub):
    for name in ("one", "two", "hush"):
        files = {"config.json": name.encode(), "model.bin": content(SIZE, name)}
        hub.commit(f"acme/{name}", files, private=name == "hush")
    hub.granted.add(TOKEN)
    return Metrics()


@pytest.fixture
def promtool():
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    if not (program := shutil.which("promtool", path=path)):
        pytest.skip("promtool is not installed")

    def check(*words, input=None):
        done = subprocess.run([program, *words], input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return check


def rules():
    return yaml.safe_load(RULES.read_text())["groups"][0]["rules"]


def panel_queries():
    panels = json.loads((DOCS / "monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [re.sub(r"\$__\w+", "5m", query).replace("$instance", ".*") for query in queries]


def test_hits_bytes_evictions_builds_and_errors_are_counted(mount, hub, metrics):
    config = metrics.setting + recipe("upper") + recipe("broken", "exit 3")
    fs = mount(limit="12MiB", config=config, env={"HF_TOKEN": TOKEN})
    series = {(s.name, *s.labels.items()) for s in metrics.samples()}

    hub.fault("content", Status(503), times=1)
    for _ in range(3):
        load(fs.model("acme/hush"), "model.bin")
    assert (metrics("opens_total", result="miss"), metrics("opens_total", result="hit")) == (1, 2)
    assert metrics("opened_bytes_total", kind="model", result="hit") == 2 * SIZE
    assert metrics("fetched_bytes_total") == SIZE
    assert metrics("fetch_errors_total") == metrics("fetch_errors_total", cause="Unavailable") == 1

    settled(fs)
    load(fs.model("acme/two"), "model.bin")
    assert (metrics("evictions_total"), metrics("evicted_bytes_total", kind="model")) == (1, SIZE)
    with (fs.model("acme/two") / "model.bin").open("rb"):
        with fails(errno.ENOSPC):
            (fs.model("acme/one") / "model.bin").open("rb")
        assert metrics("errors_total", cause="NoSpace") == metrics("open_files") == 1
        assert SIZE < metrics("cache_reserved_bytes") < metrics("cache_used_bytes") < 12 * MIB
    assert metrics("cache_limit_bytes") == 12 * MIB

    hub.commit("acme/tiny", {"config.json": b"tiny"})
    hub.fault("content", Flip(0), times=1)
    load(add(fs, "upper"), "engine")
    with fails(errno.EIO):
        os.listdir(add(fs, "broken"))
    assert metrics("fetch_errors_total", cause="Corrupt") == 1
    assert [metrics("build_seconds_count", result=r) for r in ("built", "failed")] == [1, 1]
    assert metrics("wait_seconds_count", stage="build") == 2
    assert metrics("opens_total", kind="engine") == 1

    assert {(s.name, *s.labels.items()) for s in metrics.samples()} == series
    assert not re.search("acme|hush|upper", metrics.text())


def test_a_wait_shows_while_it_lasts_and_when_it_has_ended(mount, hub, metrics):
    fs = mount(config=metrics.setting)
    hub.fault("content", Hang())
    with python("import sys; open(sys.argv[1], 'rb').read(1)", fs.model("acme/one") / "model.bin"):
        eventually(lambda: metrics("longest_wait_seconds", stage="read") > 0.3)
        assert metrics("waiting", stage="read") >= 1 and metrics("transfers") == 1
        hub.clear_faults()
        eventually(lambda: metrics("waiting") == 0)
    assert metrics("wait_seconds_sum", stage="read") > 0.3
    quick = metrics("wait_seconds_bucket", stage="read", le="0.25")
    assert quick < metrics("wait_seconds_count", stage="read")


def test_the_dashboard_the_rules_and_the_docs_name_what_a_scrape_has(mount, metrics, promtool):
    mount(config=metrics.setting)
    samples = metrics.samples()
    promtool("check", "metrics", input=metrics.text())
    for query in [*panel_queries(), *(rule["expr"] for rule in rules())]:
        selectors = re.findall(r"\b((?:modelfs|process)_\w+)(?:\{(.*?)\})?", query)
        assert selectors or query.startswith("up{")
        labels = {"instance", "job"}
        for name, matchers in selectors:
            found = [sample.labels for sample in samples if sample.name == name]
            assert found, f"{name} in {query}"
            labels.update(*found)
            for label, pattern in re.findall(r'(\w+)[=!]~?"(.*?)"', matchers):
                for choice in pattern.split("|") if label != "instance" else ():
                    assert any(re.fullmatch(choice, each[label]) for each in found), query
        for grouping in re.findall(r"\b(?:by|without|on) \((.*?)\)", query):
            assert set(grouping.split(", ")) <= labels, query
    documented = set(re.findall(r"`(modelfs_\w+)`", (DOCS / "telemetry.md").read_text()))
    assert documented == {"modelfs_info", *(metric.name for metric in declared.ALL)}


def test_promtool_takes_every_query_and_each_alert_fires_on_its_fault(promtool, tmp_path):
    promtool("check", "rules", RULES)
    panels = [{"record": f"panel:{n}", "expr": query} for n, query in enumerate(panel_queries())]
    (tmp_path / "panels").write_text(json.dumps({"groups": [{"name": "all", "rules": panels}]}))
    promtool("check", "rules", tmp_path / "panels")

    healthy = {
        'up{job="modelfs"}': "1x30",
        'modelfs_errors_total{cause="NotFound"}': "0+99x30",
        'modelfs_longest_wait_seconds{stage="build"}': "0+60x30",
        'modelfs_evicted_bytes_total{kind="model"}': "0+1x30",
        "modelfs_cache_limit_bytes": "100x30",
        "modelfs_cache_reserved_bytes": "50x30",
    }
    faults = {
        "Down": {'up{job="modelfs"}': "0x30"},
        "CallsFail": {'modelfs_errors_total{cause="NoSpace"}': "0x25 1x5"},
        "CorruptContent": {'modelfs_fetch_errors_total{cause="Corrupt"}': "0x25 1x5"},
        "OriginFailing": {'modelfs_fetch_errors_total{cause="Unavailable"}': "0+4x30"},
        "ReadsStall": {'modelfs_longest_wait_seconds{stage="read"}': "90x30"},
        "CacheHeld": {"modelfs_cache_reserved_bytes": "95x30"},
        "CacheThrashing": {'modelfs_evicted_bytes_total{kind="model"}': "0+10x30"},
        "BuildsFail": {'modelfs_build_seconds_count{result="failed"}': "0x25 1x5"},
        "LogLost": {'modelfs_telemetry_lost_total{at="log"}': "0x25 1x5"},
    }
    assert [rule["alert"] for rule in rules()] == [f"Modelfs{name}" for name in faults]

    def case(series, *alerts):
        firing = [{"labels": f'{{alertname="Modelfs{name}"}}', "value": 1} for name in alerts]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": s, "values": v} for s, v in (healthy | series).items()],
            "promql_expr_test": [{"expr": query, "eval_time": "30m", "exp_samples": firing}],
        }

    cases = [case({}), *(case(series, name) for name, series in faults.items())]
    (tmp_path / "cases").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    promtool("test", "rules", tmp_path / "cases")


def test_without_an_address_nothing_listens_or_is_imported(mount, metrics):
    fs = mount(env={"PYTHONPROFILEIMPORTTIME": "1"})
    load(fs.model("acme/one"), "model.bin")
    assert "trio" in fs.log() and "prometheus" not in fs.log()
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    listening = {f"socket:[{row[9]}]" for row in sockets if row[3] == "0A"}
    held = (os.path.realpath(each) for each in Path(f"/proc/{fs.pid}/fd").iterdir())
    assert not listening & set(map(os.path.basename, held))


def test_a_taken_port_stops_no_read_and_a_restart_binds_at_once(mount, metrics):
    with socket.create_server(("127.0.0.1", metrics.port)):
        fs = mount(config=metrics.setting)
        eventually(lambda: "Address already in use" in fs.log())
        load(fs.model("acme/one"), "config.json")
    assert metrics("opens_total") == 1
    for end in (fs.stop, fs.kill):
        with socket.create_connection(("127.0.0.1", metrics.port)):
            metrics.text()
            end()
            fs.restart()
            assert metrics("opens_total") == 0
    assert fs.log().count("cannot serve metrics") == 1


def test_the_port_follows_the_setting():
    first, second = Metrics(), Metrics()
    address = [("127.0.0.1", first.port)]

    async def move():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Exporter(lambda: address[0], lambda: None).run)
            assert "modelfs_info" in await trio.to_thread.run_sync(first.text)
            address[0] = ("127.0.0.1", second.port)
            assert "modelfs_info" in await trio.to_thread.run_sync(second.text)
            with fails(errno.ECONNREFUSED):
                socket.create_connection(("127.0.0.1", first.port))
            nursery.cancel_scope.cancel()

    trio.run(move)


def test_idle_and_garbled_clients_take_no_thread_and_reach_no_log(mount, metrics):
    fs = mount(config=metrics.setting)
    metrics.text()
    threads = len(os.listdir(f"/proc/{fs.pid}/task"))
    with ExitStack() as clients:
        for _ in range(60):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", metrics.port)))
        client.sendall(b"\x16\x03garbled\r\n\r\n")
        assert b"400" in client.makefile("rb").read()
        assert metrics("opens_total") == 0
        assert len(os.listdir(f"/proc/{fs.pid}/task")) < threads + 10
        assert fs.stop() == 0
    assert "garbled" not in fs.log()


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("localhost:9477", ("localhost", 9477)),
        ("9477", ("127.0.0.1", 9477)),
        (":9477", ("0.0.0.0", 9477)),
        ("[::1]:9477", ("::1", 9477)),
        ("http://127.0.0.1:9477/metrics", ("127.0.0.1", 9477)),
        ("False", None),
        ("", None),
    ],
)
def test_addresses_as_people_write_them(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize("text", ["True", "1", "host", "host:0", "host:70000", "https://host:80"])
def test_a_wrong_address_is_refused(text):
    with pytest.raises(BadInput, match="host and a port"):
        parse_address(text)
