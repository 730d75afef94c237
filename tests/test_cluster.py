"""`modelfs cluster` against real sshd, Slurm and mounts. Each sshd and daemon stands for a node."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

import modelfs
from tests.support.readers import eventually
from tests.support.slurm import Slurm
from tests.support.sshd import USER, Client, Sshd, free_port, make_key, write_program

REPO = "acme/tiny"
WEIGHTS = random.Random(0).randbytes(2_000_000)
FILES = {"config.json": b"{}", "model.safetensors": WEIGHTS}
AWKWARD = 'it\'s "a" $(touch ran) `touch ran`; $HOME * \\ é -x'
CONFIG = b"a: 'it''s'\r\nb: \"$(touch ran) \\n %s `x`\"\nEOF\n\0\xff# no newline"
MODELFS = [sys.executable, "-m", "modelfs"]


class Lab:
    def __init__(self, root, stack):
        self.root, self.stack = root, stack
        self.client = Client(root / "client")
        self.file = root / "cluster.yaml"
        self.nodes = [self.serve(f"node{number}") for number in range(3)]
        self.hosts = [node.address for node in self.nodes]

    def serve(self, name, authorized=None, trusted=True, **options):
        made = Sshd(self.root / name, authorized or self.client.public_key, **options)
        if trusted:
            self.client.trust(made.port, made.public_key)
        return self.stack.enter_context(closing(made))

    def describe(self, **settings):
        self.file.write_text(json.dumps(settings))

    def command(self, *words):
        options = ["-c", self.file, "--ssh-config", self.client.config]
        return [*MODELFS, "cluster", words[0], *options, *words[1:]]

    def run(self, *words, code=0, prefix=(), **options):
        done = subprocess.run([*prefix, *self.command(*words)], capture_output=True, **options)
        assert done.returncode == code, (done.stdout + done.stderr).decode()
        return done

    def rows(self, *words, **options):
        """Each node's line of the table, without its name."""
        lines = self.run(*words, **options).stdout.decode().splitlines()[1:]
        return {line.split()[0]: " ".join(line.split()[1:]) for line in lines}

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)["nodes"]


@pytest.fixture(scope="module")
def shared_lab():
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="modelfs-test-")))
        root.chmod(0o755)
        yield Lab(root, stack)


@pytest.fixture
def lab(shared_lab):
    for node in shared_lab.nodes:
        for folder in (node.home, node.bin):
            shutil.rmtree(folder)
            folder.mkdir()
    shared_lab.file.write_text("\n".join(shared_lab.hosts))
    return shared_lab


def real_modelfs(fs):
    source = Path(modelfs.__file__).parents[1]
    return shlex.join(["env", f"PYTHONPATH={source}", f"MODELFS_MOUNT={fs.path}", *MODELFS])


@pytest.fixture
def daemons(lab, mount, hub):
    hub.commit(REPO, FILES)
    made = [mount() for _ in lab.nodes[:2]]
    for node, fs in zip(lab.nodes, made, strict=False):
        write_program(node.bin / "modelfs", f'exec {real_modelfs(fs)} "$@"')
    lab.file.write_text("\n".join(lab.hosts[:2]))
    return made


def test_every_host_fetches_pins_and_reports(lab, daemons, hub):
    model = f"{REPO}@{hub.repo(REPO).refs['main'][:12]}"
    rows = lab.rows("prefetch", REPO, "--dry-run")
    assert rows == dict.fromkeys(lab.hosts[:2], f"ok {model} 2 2.0 MB 2.0 MB")
    assert hub.sent("model.safetensors") == 0
    assert lab.rows("prefetch", f"https://huggingface.co/{REPO}") == rows
    assert hub.sent("model.safetensors") == 2 * len(WEIGHTS)
    assert set(lab.rows("pin", REPO).values()) == {f"ok {model} 2 2.0 MB 0 B pinned"}
    assert [node["result"]["pid"] for node in lab.json("status")] == [fs.pid for fs in daemons]
    hub.stop()
    for fs in daemons:
        assert (fs.model(REPO) / "model.safetensors").read_bytes() == WEIGHTS
        assert fs.json("ls")[0]["pinned"]


def test_failed_hosts_stop_no_other_and_show_in_the_exit_code(lab, daemons):
    dead = f"127.0.0.1:{free_port()}"
    rows = lab.rows("pin", REPO, "--hosts", f"{dead},{USER}@{lab.hosts[0]}", code=6)
    assert rows[dead].startswith("failed") and "Connection refused" in rows[dead]
    assert daemons[0].json("ls")[0]["pinned"]

    daemons[1].stop()
    rows = lab.rows("status", "--hosts", ",".join(lab.hosts), code=1)
    assert rows[lab.hosts[0]].startswith("ok")
    assert "not a modelfs mount" in rows[lab.hosts[1]]
    assert "install modelfs there" in rows[lab.hosts[2]]


def test_a_nodes_own_refusal_comes_back_whole(lab, daemons, hub):
    failures = [node["error"] for node in lab.json("prefetch", "acme/absent", code=3)]
    assert failures == [daemons[0].json("prefetch", "acme/absent", check=False)["error"]] * 2
    hub.commit("acme/gguf", {"m-Q4_0.gguf": b"4", "m-Q8_0.gguf": b"8", AWKWARD: b"x"})
    lab.file.write_text(lab.hosts[0])
    assert "m-Q4_0.gguf" in lab.rows("prefetch", "acme/gguf", code=2)[lab.hosts[0]]
    (node,) = lab.json("prefetch", "acme/gguf", "--include", AWKWARD)
    assert [file["path"] for file in node["result"]["files"]] == [AWKWARD]
    assert not os.listdir(lab.nodes[0].home)


def test_nodes_on_different_commits_are_a_failure(lab, daemons, hub):
    daemons[0].cli("prefetch", REPO)
    newer = hub.commit(REPO, {"config.json": b"[]"})
    assert b"2 different commits" in lab.run("prefetch", REPO, code=1).stderr
    assert [node["result"]["commit"] for node in lab.json("pin", f"{REPO}@{newer}")] == [newer] * 2


def test_the_local_executor_uses_the_named_program_and_mount(lab, mount):
    fs, other = mount(), mount()
    write_program(program := lab.root / "my modelfs", f'exec {shlex.join(MODELFS)} "$@"')
    lab.describe(executor="local", modelfs={"program": str(program), "mount": str(fs.path)})
    assert [node["result"]["pid"] for node in lab.json("status")] == [fs.pid]
    lab.describe(executor="local", modelfs={"mount": str(other.path)})
    found = lab.json("status", env=os.environ | {"PATH": "/usr/bin:/bin"})
    assert [node["result"]["pid"] for node in found] == [other.pid]


@pytest.fixture
def fleet(lab, mount, hub, ais_bucket):
    """Hosts of one tier: one that only reads, a publisher with no Hub, and a publisher."""
    hub.commit(REPO, FILES)
    tier = f'{ais_bucket.config()}[shared]\nurl = "{ais_bucket.url}/tier"\n'
    publishing = f"{tier}publish = true"
    made = [mount(config=tier), mount(config=publishing, env={"HF_HUB_OFFLINE": "1"})]
    made.append(mount(config=publishing))
    for node, fs in zip(lab.nodes, made, strict=True):
        write_program(node.bin / "modelfs", f'exec {real_modelfs(fs)} "$@"')
    return made


def test_with_a_shared_tier_one_publisher_goes_first(lab, fleet, hub):
    done = lab.run("prefetch", REPO, "--json")
    assert [line.split()[0] for line in done.stderr.decode().splitlines()] == lab.hosts[1:]
    assert [node["ok"] for node in json.loads(done.stdout)["nodes"]] == [True] * 3
    assert hub.sent("model.safetensors") == len(WEIGHTS)
    for fs in fleet:
        assert [row["cached"] for row in fs.json("ls")] == [len(WEIGHTS) + 2]


def test_the_others_do_not_wait_for_a_tier_that_is_down(lab, fleet, hub, ais_bucket):
    ais_bucket.server.gateway.stop()
    said = lab.run("prefetch", REPO, "--hosts", ",".join(lab.hosts[::2])).stderr.decode()
    assert f"the others go ahead, though {lab.hosts[2]} has trouble with the tier" in said
    assert hub.sent("model.safetensors") == 2 * len(WEIGHTS)


def test_the_wait_for_uploads_has_a_bound(lab, fleet):
    """The publisher's status is made to show an upload that never ends."""
    slow = 'import json, sys; it = json.load(sys.stdin); it.get("shared", {})["uploading"] = 1'
    doctor = shlex.join([sys.executable, "-c", f"{slow}; print(json.dumps(it))"])
    write_program(lab.nodes[2].bin / "modelfs", f'{real_modelfs(fleet[2])} "$@" | {doctor}')
    options = "--hosts", ",".join(lab.hosts[::2]), "--publish-timeout", "1ms"
    assert b"still has 1 to upload" in lab.run("prefetch", REPO, *options).stderr


def test_objects_are_fetched_on_all_nodes_at_once(lab, fleet, ais_bucket):
    ais_bucket.put(f"run/{AWKWARD}", WEIGHTS)
    done = lab.run("pin", f"{ais_bucket.url}/run/{AWKWARD}")
    assert not done.stderr and done.stdout.count(b"pinned") == 3
    assert [[row["cached"] for row in fs.json("ls")] for fs in fleet] == [[len(WEIGHTS)]] * 3


def test_a_host_with_an_unknown_or_changed_key_runs_nothing(lab):
    unknown, changed = (lab.serve(name, trusted=False) for name in ("unknown", "changed"))
    lab.client.trust(changed.port, unknown.public_key)
    known = lab.client.known_hosts.read_text()
    lab.describe(hosts=[unknown.address, changed.address, lab.hosts[0]])
    rows = lab.rows("mkdir", "~/made", code=6)
    for host in (unknown, changed):
        assert "Host key verification failed" in rows[host.address] and not os.listdir(host.home)
    assert (lab.nodes[0].home / "made").is_dir() and lab.client.known_hosts.read_text() == known


def test_logins_that_a_crowded_sshd_turns_away_are_tried_again(lab, tmp_path):
    crowded = lab.serve("crowded", max_startups=2)
    (config := tmp_path / "config").write_text(
        f"{lab.client.config.read_text()}HostName 127.0.0.1\nPort {crowded.port}\n"
    )
    rows = lab.rows("mkdir", "~/made", "--hosts", "n[1-6]", "--ssh-config", config)
    assert rows == {f"n{number}": "ok ~/made" for number in range(1, 7)}
    assert "past MaxStartups" in crowded.log()


def test_check_lists_all_that_is_missing_on_each_host(lab, tmp_path):
    (there := tmp_path / AWKWARD).touch()
    (dangling := tmp_path / "link").symlink_to("nowhere")
    sources = [tmp_path / "gone", there, dangling, there / "below"]
    mounts = [f"{source}:/{n}".replace("$", "$$") for n, source in enumerate(sources)]
    lab.describe(hosts=lab.hosts, mounts=mounts)
    missing = f"failed missing {sources[0]}, {dangling}, {there}/below (Not a directory)"
    assert lab.rows("check", code=3) == dict.fromkeys(lab.hosts, missing)
    lab.describe(hosts=lab.hosts, mounts=mounts[1])
    assert lab.rows("check") == dict.fromkeys(lab.hosts, "ok all 1 exist")


def test_names_and_content_arrive_as_they_are(lab, tmp_path):
    (config := tmp_path / "run.yaml").write_bytes(CONFIG)
    config.chmod(0o600)
    lab.describe(hosts=lab.hosts, job_dir="~/jobs")
    lab.run("mkdir", f"~/{AWKWARD}/deep", "logs")
    lab.run("push-config", config, f"{AWKWARD}/")
    lab.run("push-config", "-", "empty", input=b"")
    for node in lab.nodes:
        pushed = node.home / "jobs" / AWKWARD / "run.yaml"
        assert pushed.read_bytes() == CONFIG and pushed.stat().st_mode & 0o777 == 0o600
        assert (node.home / "jobs/empty").read_bytes() == b""
        assert {str(path.relative_to(node.home)) for path in node.home.rglob("*")} == {
            *(AWKWARD, f"{AWKWARD}/deep", "jobs", "jobs/logs", "jobs/empty"),
            *(f"jobs/{AWKWARD}", f"jobs/{AWKWARD}/run.yaml"),
        }


def test_a_config_is_replaced_whole_or_not_at_all(lab):
    large = random.Random(1).randbytes(4 << 20)
    fine, full, folder = (node.home / "c.yaml" for node in lab.nodes)
    fine.write_text("old")
    fine.chmod(0o640)
    full.write_text("old")
    write_program(lab.nodes[1].bin / "base64", "printf part; echo No space left >&2; exit 1")
    folder.mkdir()
    with fine.open() as reader:
        rows = lab.rows("push-config", "-", "~/c.yaml", input=large, code=1)
        assert reader.read() == "old"
    assert fine.read_bytes() == large and fine.stat().st_mode & 0o777 == 0o640
    assert rows[lab.hosts[1]] == "failed No space left" and full.read_text() == "old"
    assert "is not a file" in rows[lab.hosts[2]] and not os.listdir(folder)
    assert [os.listdir(node.home) for node in lab.nodes] == [["c.yaml"]] * 3
    assert b"4 MiB" in lab.run("push-config", "-", "~/c.yaml", input=large + b".", code=2).stderr


@contextmanager
def stuck(node):
    """The node's modelfs never ends by itself. It must have been ended after the block."""
    (pid := node.home / "pid").write_text("")
    write_program(node.bin / "modelfs", f"echo $$ >{pid}; exec sleep 80")
    yield pid.read_text
    eventually(lambda: not Path(f"/proc/{int(pid.read_text())}/cwd").exists())


def interrupt(lab, node):
    with stuck(node) as started, subprocess.Popen(lab.command("prefetch", REPO)) as process:
        eventually(started)
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT


def test_a_timeout_or_ctrl_c_ends_the_work_on_the_host(lab):
    lab.file.write_text(lab.hosts[0])
    with stuck(lab.nodes[0]):
        assert "not done in 2 s" in lab.rows("status", "--timeout", "2s", code=6)[lab.hosts[0]]
    interrupt(lab, lab.nodes[0])


class Site:
    """Slurm behind a login node that takes only the tunnel's own key."""

    def __init__(self, lab):
        (root := lab.root / "slurm").mkdir()
        self.lab, self.slurm = lab, lab.stack.enter_context(closing(Slurm(root)))
        key = make_key(identity := lab.root / "tunnel key")
        self.login = lab.serve("login", key, env=self.slurm.env, prefix=self.slurm.enter)
        self.tunnel = {"host": "127.0.0.1", "port": self.login.port, "user": USER}
        self.tunnel |= {"identity": str(identity), "job_dir": str(lab.root / "jobs")}

    def describe(self, **settings):
        self.lab.describe(**{"executor": "slurm", "ssh_tunnel": self.tunnel, **settings})


@pytest.fixture(scope="module")
def shared_site(shared_lab):
    return Site(shared_lab)


@pytest.fixture
def site(shared_site, lab):
    shared_site.slurm.await_idle()
    shared_site.describe()
    return shared_site


def test_slurm_pins_on_the_nodes_that_are_up(lab, site, mount, hub):
    hub.commit(REPO, FILES)
    fleet = {"also": mount(), "up": mount()}
    outside = f"nsenter --target={os.getpid()} --net"  # where the daemons' sockets are
    cases = (f'{name}) exec {outside} {real_modelfs(fs)} "$@";;' for name, fs in fleet.items())
    write_program(site.login.bin / "modelfs", f"case $SLURMD_NODENAME in {' '.join(cases)} esac")
    site.describe(partition="all", account="007", modelfs={"srun_args": "--job-name mine"})
    rows = lab.rows("pin", REPO, code=6)
    assert "down" in rows.pop("off") and set(rows) == set(fleet)
    for name, fs in fleet.items():
        assert rows[name].endswith("2.0 MB pinned") and fs.json("ls")[0]["pinned"]
    wanted = {"Name=mine", "Partition=all", "Account=007", "TimeLimit=30"}
    assert wanted < set(site.slurm.finished_jobs()[-1].split())

    pids = [(node["node"], node["result"]["pid"]) for node in lab.json("status", "--hosts=up,also")]
    assert pids == [(name, fleet[name].pid) for name in ("up", "also")]


def test_slurm_writes_on_the_login_node_unless_told(lab, site, tmp_path):
    site.describe(mounts=[f"{tmp_path}/a b:/workspace", f"{tmp_path}/c:/data"])
    assert lab.rows("check", code=3) == {"up": f"failed missing {tmp_path}/a b, {tmp_path}/c"}
    assert list(lab.rows("mkdir", "/workspace/logs", "logs")) == ["127.0.0.1"]
    assert (tmp_path / "a b/logs").is_dir() and (lab.root / "jobs/logs").is_dir()
    content = CONFIG * 10_000
    rows = lab.rows("push-config", "-", f"/data/{AWKWARD}", "--every-node", input=content)
    assert list(rows) == ["up"] and (tmp_path / "c" / AWKWARD).read_bytes() == content
    assert lab.rows("check") == {"up": "ok all 2 exist"}


def test_a_busy_node_is_reached_through_its_job(lab, site):
    site.describe(mounts="/:/host", partition="all")
    submit = ("sbatch", "--parsable", "--output=/dev/null", "--chdir=/", "--wrap=srun sleep 80")
    job = site.slurm.run(*submit)
    try:
        eventually(lambda: site.slurm.run("squeue", "-hj", job, "-o", "%T") == "RUNNING")
        rows = lab.rows("check", "--hosts", "up,also", "--queue-timeout", "2s", code=6)
        assert "Unable to allocate" in rows["up"] and rows["also"] == "ok all 1 exist"
        assert lab.rows("check", "--job", job) == {"up": "ok all 1 exist"}
        lab.describe(executor="slurm", job_dir="/jobs", mounts="/:/host")
        inside = os.environ | site.slurm.env | {"SLURM_JOB_ID": job}
        assert lab.rows("check", prefix=site.slurm.enter, env=inside) == {"up": "ok all 1 exist"}
    finally:
        site.slurm.run("scancel", job)


def test_what_slurm_does_not_know_is_named(lab, site):
    assert lab.rows("status", "--hosts", "off", code=3) == {
        "off": "failed the default partition has no such node"
    }
    site.describe(partition="no such")
    assert b"no node in the partition no such" in lab.run("status", code=3).stderr
    site.describe(ssh_tunnel=site.tunnel | {"identity": None})
    said = lab.run("status", code=6).stderr
    assert b"login node" in said and b"Permission denied" in said


def test_ctrl_c_leaves_no_slurm_job(lab, site):
    interrupt(lab, site.login)
    eventually(lambda: not site.slurm.run("squeue", "-h"))
