"""TLS in worker processes: the same bytes, checks and errors as in the daemon itself."""

import os
import signal
import socket
import ssl
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from modelfs.errors import Unavailable
from modelfs.origins import http, tls_pool
from modelfs.origins.tls_worker import Trust
from tests.support.hub import Hang, Hub, Reset, Stall, Trickle, make_certificate
from tests.support.listener import Listener
from tests.support.proxy import Proxy
from tests.support.readers import MIB, content, eventually, hashes, mapper, sha
from tests.support.system import workers_of

WEIGHTS = content(60 * MIB + 1)
WORKERS, IMPATIENT = "tls_workers = 2", 'stall_timeout = "1s"'


@pytest.fixture
def certificate(tmp_path):
    return make_certificate(tmp_path)


@pytest.fixture
def secure(certificate):
    with Hub(tls=certificate) as hub:
        hub.commit("acme/tiny", {"model.safetensors": WEIGHTS})
        yield hub


@pytest.fixture
def start(mount, secure, certificate):
    env = {"REQUESTS_CA_BUNDLE": certificate[0]}
    return lambda config="": mount(endpoint=secure.url, config=f"{WORKERS}\n{config}", env=env)


@pytest.fixture
def pool(monkeypatch):
    """For a client in this process."""
    monkeypatch.setattr(http, "POOL", made := tls_pool.Pool())
    monkeypatch.setattr(tls_pool, "IDLE", 1)
    made.size = 1
    yield made
    eventually(lambda: not workers_of(os.getpid()))


def weights(fs):
    return fs.model("acme/tiny") / "model.safetensors"


def get(client, url):
    return client.content(*client.request("GET", url, lambda _: {}), 100 * MIB)


@contextmanager
def serving(answer, certificate):
    server = Listener(answer, certificate)
    server.start()
    try:
        yield server
    finally:
        server.close()


def shared_bytes():
    """Of the memory that this process shares with workers."""
    total = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "modelfs-tls" in str(descriptor.readlink()):
                total += descriptor.stat().st_blocks * 512
    return total


def test_a_load_goes_through_the_workers_and_they_end_with_the_daemon(start, secure):
    fs = start()
    secure.shape(latency=0.02)
    with mapper(weights(fs)) as child:
        assert hashes(child) == [sha(WEIGHTS)]
    assert secure.sent() == len(WEIGHTS)
    workers = workers_of(fs.pid)
    assert len(workers) == 2
    counts = (Path(f"/proc/{pid}/io").read_text().split()[1] for pid in workers)
    assert sum(map(int, counts)) >= len(WEIGHTS)  # bytes that they have read
    fs.kill()
    eventually(lambda: not any(Path(f"/proc/{pid}/fd/0").exists() for pid in workers))


@pytest.mark.parametrize("fault", [Stall(100_000), Reset(100_000), Trickle(), Hang()], ids=repr)
def test_a_passing_fault_goes_unnoticed(start, secure, fault):
    fs = start(IMPATIENT)
    secure.fault("cdn", fault, times=3, after=2)
    assert weights(fs).read_bytes() == WEIGHTS


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stuck_worker_is_replaced(start, secure, how):
    fs = start(IMPATIENT)
    secure.shape(total=40e6)
    with mapper(weights(fs)) as child:
        eventually(lambda: secure.sent() > 10 * MIB)
        victims = workers_of(fs.pid)
        for pid in victims:
            os.kill(pid, how)
        try:
            assert hashes(child) == [sha(WEIGHTS)]
        finally:
            for pid in set(victims) & set(workers_of(fs.pid)):
                os.kill(pid, signal.SIGKILL)


def test_a_tunnel_through_a_proxy(mount, secure, certificate):
    with Proxy() as proxy:
        env = {"SSL_CERT_FILE": certificate[0], "HTTPS_PROXY": proxy.url}
        fs = mount(endpoint=secure.url, config=WORKERS, env=env)
        assert weights(fs).read_bytes() == WEIGHTS
        assert workers_of(fs.pid) and {request.method for request in proxy.requests} == {"CONNECT"}


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_workers_check_the_certificate_and_the_name(pool, secure, certificate):
    url, trusting = f"{secure.url}/api/models/acme/tiny", Trust(str(certificate[0]))
    with pytest.raises(Unavailable, match=r"CERTIFICATE_VERIFY_FAILED.*private authority"):
        get(http.Http(5, 1, Trust()), url)
    assert workers_of(os.getpid())
    with pytest.raises(Unavailable, match="mismatch"):
        get(http.Http(5, 1, trusting), url.replace("127.0.0.1", "127.1"))
    assert b"acme/tiny" in get(http.Http(5, 1, trusting), url)
    assert b"acme/tiny" in get(http.Http(5, 1, Trust(verify=False)), url)


def test_an_idle_worker_ends_and_its_connection_is_not_reused(pool, secure, certificate):
    client, url = http.Http(5, 1, Trust(str(certificate[0]))), f"{secure.url}/api/models/acme/tiny"
    answer = get(client, url)
    assert workers_of(os.getpid())
    eventually(lambda: not workers_of(os.getpid()))
    assert get(client, url) == answer


@pytest.mark.parametrize("interpreter", ["/nonexistent", "/bin/false"])
def test_the_daemon_decrypts_if_no_worker_starts(
    pool, secure, certificate, monkeypatch, interpreter
):
    monkeypatch.setattr(sys, "executable", interpreter)
    client = http.Http(5, 1, Trust(str(certificate[0])))
    assert get(client, f"{secure.url}/acme/tiny/resolve/main/model.safetensors") == WEIGHTS


def test_a_pooled_connection_gives_its_memory_back_when_idle(pool, secure, certificate):
    client = http.Http(5, 1, Trust(str(certificate[0])))
    assert get(client, f"{secure.url}/acme/tiny/resolve/main/model.safetensors") == WEIGHTS
    assert shared_bytes()
    eventually(lambda: not workers_of(os.getpid()))
    assert not shared_bytes()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_answer_of_no_stated_length_is_not_taken_for_whole(pool, certificate, workers):
    def answer(exchange):
        exchange.send_response(200)
        exchange.send_header("Connection", "close")
        exchange.end_headers()
        time.sleep(0.2)
        exchange.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        exchange.wfile.write(b"the first half")
        os.write(exchange.connection.fileno(), b"\x17\3\3\0\x20" + bytes(32))  # a bad record

    pool.size = workers
    with serving(answer, certificate) as server, pytest.raises(Unavailable, match="RECORD"):
        get(http.Http(5, 1, Trust(str(certificate[0]))), server.url)


def test_a_large_upload_arrives_whole(pool, certificate):
    def answer_with_hash(exchange):
        body = sha(exchange.rfile.read(int(exchange.headers["Content-Length"]))).encode()
        exchange.send_response(200)
        exchange.send_header("Content-Length", str(len(body)))
        exchange.send_header("Connection", "close")
        exchange.end_headers()
        exchange.wfile.write(body)

    client = http.Http(5, 1, Trust(str(certificate[0])))
    with serving(answer_with_hash, certificate) as server:
        sent = client.request("PUT", server.url, lambda _: {}, body=WEIGHTS)
        assert client.content(*sent, 100).decode() == sha(WEIGHTS)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_and_steady_upload_outlasts_the_timeout(pool, certificate, workers):
    def read_slowly(exchange):
        for _ in range(30):
            exchange.rfile.read(MIB)
            time.sleep(0.1)
        exchange.send_error(409)

    pool.size = workers
    client = http.Http(2, 1, Trust(str(certificate[0])))
    with serving(read_slowly, certificate) as server:
        _, response = client.request("PUT", server.url, lambda _: {}, body=WEIGHTS[: 30 * MIB])
        http.dispose(response)
    assert response.status == 409


def test_a_refusal_is_heard_though_it_cuts_an_upload(pool, certificate):
    client = http.Http(5, 1, Trust(str(certificate[0])))
    with serving(lambda exchange: exchange.send_error(403), certificate) as server:
        _, response = client.request("PUT", server.url, lambda _: {}, body=WEIGHTS)
        http.dispose(response)
    assert response.status == 403


@pytest.mark.parametrize("workers", [0, 1])
def test_the_server_learns_the_name_the_protocol_and_who_we_are(pool, certificate, workers):
    def answer(exchange):
        heard.append(exchange.connection.selected_alpn_protocol())
        exchange.send_error(404)

    pool.size, heard = workers, []
    client = http.Http(5, 1, Trust(str(certificate[0]), True, *map(str, certificate)))
    with serving(answer, certificate) as server:
        server.tls.verify_mode = ssl.CERT_REQUIRED
        server.tls.load_verify_locations(certificate[0])
        server.tls.set_alpn_protocols(["h2", "http/1.1"])
        server.tls.sni_callback = lambda _, name, __: heard.append(name)
        get(client, f"https://localhost:{server.port}")
    assert heard == ["localhost", "http/1.1"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_private_authority_needs_no_key_usage(mount, tmp_path, workers):
    """`openssl req -x509` makes such ones, which Python refuses by default."""
    authority, authority_key = make_certificate(tmp_path)
    (folder := tmp_path / "issued").mkdir()
    with Hub(tls=make_certificate(folder, issuer=(authority, authority_key))) as hub:
        hub.commit("acme/tiny", {"config.json": b"{}"})
        env, config = {"REQUESTS_CA_BUNDLE": authority}, f"tls_workers = {workers}"
        fs = mount(endpoint=hub.url, config=f'{config}\nopen_timeout = "3s"', env=env)
        assert (fs.model("acme/tiny") / "config.json").read_bytes() == b"{}"
