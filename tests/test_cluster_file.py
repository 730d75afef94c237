"""Cluster files, and the commands that need no other machine."""

import json
import os
import subprocess
import sys
from pathlib import PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from modelfs import cli
from modelfs.cluster import binds, description, document, hosts
from modelfs.errors import BadInput, NotFound

CLEAN = """\
# The team's cluster
executor: slurm

containers:
  vllm: vllm/vllm-openai:latest
job_name_prefix: "team:"

ssh_tunnel:
  host: login.example.org
  user: ${WHO}
  job_dir: /lustre/${WHO}/jobs
account: 007
partition: batch

mounts:
  - /lustre/${WHO}:/workspace  # mine
  - /mnt:/mnt:ro,rslave
  # - /old:/old

timeouts:
  batch: 04:00:00
env_vars:
  - HF_HOME=/workspace/hf
"""
FLAGS = {
    "docker": ["-v", "/lustre/ada:/workspace", "-v", "/mnt:/mnt:ro,rslave"],
    "pyxis": ["--container-mounts=/lustre/ada:/workspace,/mnt:/mnt:ro+rslave"],
}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELFS_CLUSTER", str(made := tmp_path / "cluster.yaml"))
    monkeypatch.setenv("WHO", "ada")
    monkeypatch.setenv("EMPTY", "")
    made.write_text(CLEAN)
    return made


@pytest.fixture
def run(file, capsys):
    def command(*words, code=0):
        found = cli._run(["cluster", *map(str, words)])
        printed = capsys.readouterr()
        assert found == code, printed
        return printed.err if code else printed.out

    return command


def with_mounts(*mounts):
    return f"executor: local\nmounts: {json.dumps(mounts)}\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n").rstrip(),
        f"---\n{CLEAN}...\n",
        f"{CLEAN}---\n",
        CLEAN.replace("\n  - ", "\n- "),
        CLEAN.replace("slurm", "'Slurm'").replace("/workspace ", "/workspace/ "),
        CLEAN.replace("${WHO}", "$WHO").replace("user: $WHO", 'user: "{WHO}"'),
        CLEAN.replace("  # - /old:/old", "  - //mnt/:/mnt:rslave+ro\n  -"),
        CLEAN.replace("account: 007", "x: &site {account: 007, partition: no}\n<<: *site"),
        CLEAN + "packager: !!python/object:nemo_run.Packager {}\nother: ${oc.env:UNSET}\n",
    ],
    ids=range(12),
)
def test_a_file_as_people_save_it_means_the_same(run, file, saved):
    file.write_bytes(saved.encode())
    assert json.loads(run("mounts", "--json")) == FLAGS
    cluster = description.parse(description.read(file)[1], "")
    assert cluster.slurm and cluster.job_dir() == "/lustre/ada/jobs"
    assert (cluster.tunnel().host.user, cluster.tunnel().host.name) == ("ada", "login.example.org")
    assert [cluster.slurm_setting(key) for key in ("account", "partition")] == ["007", "batch"]


SLURM = "executor: slurm\nmounts: [/a:/b]\n"
REFUSED = {
    "unknown executor 'kubernetes'": "executor: kubernetes\n",
    "names no executor and no hosts": "mounts: [/a:/b]\n",
    "names no executor and no host": "# nothing\n",
    "hosts is empty": "executor: local\nhosts:\n",
    "needs ssh_tunnel": SLURM,
    "ssh_tunnel has no host": SLURM + "ssh_tunnel: {user: ada}",
    "line 3: ssh_tunnel must hold": SLURM + "ssh_tunnel: ada@login",
    "/no/key, is not a file": SLURM + "ssh_tunnel: {host: a, identity: /no/key}",
    "'<slurm host>' is not a host": SLURM + "ssh_tunnel: {host: <slurm host>}",
    "'-v' is not a host": "-v\n",
    "'a b' is not a host": "a b\n",
    "'a:99999' is not a host": "a:99999\n",
    "[4-1] is not a range": "a[4-1]\n",
    "over 20000 hosts": "a[1-999][1-999][1-999]\n",
    "line 3: mounts is set twice": SLURM + "mounts: []\n",
    "use spaces, not tabs": "executor: local\nmounts:\n\t- /a:/b\n",
    "line 3: an entry of mounts must be one value": "executor: local\nmounts:\n  - /a: /b\n",
    "quote a value with {": "executor: local\nmounts:\n  - {A}:{B}\n",
    "a second document": "executor: local\n---\nexecutor: slurm\n",
    "depth": "executor: local\nx: " + "[" * 5000,
    "over 1 MiB": "#" * 2**21,
    "not UTF-8": CLEAN.encode("utf-16"),
    "modelfs has no setting programme": "executor: local\nmodelfs: {programme: x}\n",
    "has no mounts": "executor: local\nmount: [/a:/b]\n",
    "the variable NOT_SET_HERE": with_mounts("${NOT_SET_HERE}/a:/b"),
    "the variable EMPTY": with_mounts("$EMPTY/a:/b"),
    "'/a' is not a mount": with_mounts("/a"),
    "'~/a' is not an absolute path": with_mounts("~/a:/b"),
    "unknown option 'readonly'": with_mounts("/a:/b:readonly"),
    "both mounted at /b": with_mounts("/a:/b", "/c:/b/"),
    "control character": with_mounts("/a\nb:/b"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_wrong_file_is_refused_with_its_cause(run, file, cause):
    saved = REFUSED[cause]
    file.write_bytes(saved.encode() if isinstance(saved, str) else saved)
    said = run("check", code=2)
    assert cause in said and str(file) in said


def test_a_cluster_must_be_named(run, file, monkeypatch):
    assert "cannot read /no/file" in run("mounts", "-c", "/no/file", code=2)
    assert "names no host" in run("status", "--hosts", " ", code=2)
    assert "not a repo id" in run("prefetch", "a b/c d", code=2)
    monkeypatch.delenv("MODELFS_CLUSTER")
    assert "--cluster FILE" in run("mounts", code=2)


@pytest.mark.parametrize(
    "saved",
    [
        "gpu08\ngpu09\ngpu10\nada@b:2222\n",
        "# rack: 1\r\n\r\n gpu08 # new\r\ngpu09,gpu10,\r\ngpu08\r\nada@b:2222",
        "gpu[08-09,10] slots=8\nada@b:2222 slots=4 max_slots=8\n",
        "- gpu[08-10]\n- ada@b:2222\n",
        "hosts: gpu[08-10], ada@b:2222\n",
        "hosts: |\n  gpu[08-10]\n  ada@b:2222\n",
        '{"hosts": ["gpu[08-10]", "ada@b:2222"]}',
    ],
)
def test_host_lists_in_their_usual_forms(saved):
    found = [(host.user, host.name, host.port) for host in description.parse(saved, "").hosts]
    assert found == [*((None, f"gpu{n}", None) for n in ("08", "09", "10")), ("ada", "b", 2222)]


def test_addresses_and_domain_users_are_hosts():
    assert hosts.parse_list(["me@corp.org@[::1]:22, 10.0.0.[1-2]"]) == [
        hosts.Host("me@corp.org@[::1]:22", "::1", "me@corp.org", 22),
        hosts.Host("10.0.0.1", "10.0.0.1"),
        hosts.Host("10.0.0.2", "10.0.0.2"),
    ]


def test_flags_are_words_for_a_shell(run, file):
    assert run("mounts", "--pyxis") == f"{FLAGS['pyxis'][0]}\n"
    assert [line.split()[0] for line in run("mounts").splitlines()] == ["docker", "pyxis"]
    file.write_text(with_mounts("/it's $$5; `x`:/b:rw"))
    script = f"printf '%s\\n' {run('mounts', '--docker')}"
    assert subprocess.check_output(["sh", "-c", script], text=True) == "-v\n/it's $5; `x`:/b\n"
    assert "pyxis cannot mount" in run("mounts", "--pyxis", code=2)


def test_paths_go_by_the_longest_mount_of_whole_components(run, file):
    file.write_text(with_mounts("/data:/d", "/data/big:/big", "/other:/d/sub"))
    pairs = {"/data": "/d", "/data/big/x y": "/big/x y", "/data/bigger": "/d/bigger"}
    for host, container in (pairs | {"/other/x": "/d/sub/x"}).items():
        assert run("path", "--to-container", host) == f"{container}\n"
        assert run("path", "--to-host", f"/{container}/./") == f"{host}\n"
    assert "/database is under no mount" in run("path", "--to-container", "/database", code=3)
    assert "/etc is under no mount" in run("path", "--to-host", "/d/../etc", code=3)
    assert "/data/sub/x is hidden" in run("path", "--to-container", "/data/sub/x", code=3)
    assert "--to-host" in run("path", "/data", code=2)


paths = st.lists(st.sampled_from(["a", "ab", "b"]), max_size=3).map(
    lambda parts: PurePosixPath("/", *parts)
)


@given(st.dictionaries(paths, paths, max_size=4), paths)
def test_a_container_path_always_leads_back(sources, path):
    mounts = [binds.Bind(source, dest, ()) for dest, source in sources.items()]
    try:
        outside = binds.to_host(mounts, path)
    except NotFound:
        assert not any(dest in (path, *path.parents) for dest in sources)
    else:
        assert binds.to_host(mounts, binds.to_container(mounts, outside)) == outside


@pytest.mark.parametrize(
    "marked",
    [
        CLEAN.replace("rslave\n", "rslave\n«  - /$WHO:/new\n»"),
        "\ufeffexecutor: local\r\nmounts:\r\n- /a:/b # é\r\n«- /$WHO:/new\r\n»",
        "executor: local\nmounts:\n    -   '/a:/b'«\n    - /$WHO:/new»",
        "executor: local\nmounts:  # none yet\n«  - /$WHO:/new\n»account: x\n",
        "executor: local\n# mounts:\n#  - /a:/b\n«mounts:\n  - /$WHO:/new\n»",
        "executor: local«\nmounts:\n  - /$WHO:/new»",
        "---\nexecutor: local\n«mounts:\n  - /$WHO:/new\n»...\n",
        'executor: local\nmounts: [«"/$WHO:/new"»] # none\n',
        'executor: local\nmounts: [/a:/b«, "/$WHO:/new"»,]\n',
        '{"executor": "local"«, "mounts": ["/$WHO:/new"]»}',
    ],
    ids=range(10),
)
def test_add_changes_nothing_else_and_only_once(run, file, marked):
    before, _, rest = marked.partition("«")
    added, _, after = rest.partition("»")
    file.write_bytes((before + after).encode())
    assert run("mounts", "add", "/$WHO:/new", "/$WHO:/new") == "added /$WHO:/new\n"
    assert run("mounts", "add", "/ada/:/new:rw") == "already there\n"
    assert file.read_bytes() == (before + added + after).encode()


@given(st.text(st.characters(categories="LNPS") | st.sampled_from(" #:'\"\\")))
def test_any_added_text_reads_back(middle):
    entry = f"/{middle}:/b"
    changed = document.append("mounts:\n  - /a:/a\n", "mounts", [entry])
    assert YAML(typ="safe", pure=True).load(changed) == {"mounts": ["/a:/a", entry]}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN, "both mounted at /workspace"),
        ("a\nb\n", "list of hosts"),
        ("executor: local\nx: &x [/a:/b]\nmounts: *x\n", "edit it by hand"),
        ("executor: local\n<<: {mounts: [/a:/b]}\n", "edit it by hand"),
    ],
    ids=range(4),
)
def test_a_refused_add_leaves_the_file(run, file, saved, cause):
    file.write_text(saved)
    assert cause in run("mounts", "add", "/fine:/fine", "/other:/workspace", code=2)
    assert file.read_text() == saved


def test_adds_at_once_through_a_link_all_arrive(run, file, tmp_path):
    (link := tmp_path / "link").symlink_to(file)
    file.chmod(0o640)
    command = [sys.executable, "-m", "modelfs", "cluster", "mounts", "-c", link, "add"]
    adding = [subprocess.Popen([*command, f"/{n}:/{n}"]) for n in range(4)]
    assert [process.wait() for process in adding] == [0] * 4
    assert {f"/{n}:/{n}" for n in range(4)} < set(run("mounts", "--docker").split())
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(tmp_path)) == ["cluster.yaml", "link"]


def test_mkdir_takes_either_side_and_asks_when_it_cannot_tell(run, file, tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    file.write_text(with_mounts(f"{a}:{b}", f"{b}:{c}"))
    run("mkdir", a / "host", c / "container")
    assert "--host-path or --container-path" in run("mkdir", a / "no", b / "both", code=2)
    run("mkdir", "--host-path", b / "outer")
    run("mkdir", "--container-path", b / "inner")
    assert "set job_dir" in run("mkdir", "logs", code=2)
    made = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")}
    assert made == {"a/host", "b/container", "b/outer", "a/inner"}


def test_merges_that_loop_or_multiply_are_read_at_once():
    levels = "".join(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}\n" for n in range(60))
    text = f"k0: &k0 {{executor: slurm, <<: *k0}}\n{levels}<<: *k60\n"
    assert description.parse(text, "").slurm
    with pytest.raises(BadInput, match="undefined alias"):
        description.parse("executor: *nothing", "")


def test_the_nearest_naming_of_the_file_wins(run, file, tmp_path):
    (other := tmp_path / "other.yaml").write_text(with_mounts("/a:/b"))
    assert run("-c", other, "path", "--to-host", "/b") == "/a\n"
    assert run("-c", other, "path", "-c", file, "--to-host", "/workspace") == "/lustre/ada\n"
    run("-c", other, "mounts", "add", "/c:/d")
    assert "/c:/d" in other.read_text() and file.read_text() == CLEAN


def test_a_wrong_time_names_its_option(run):
    assert "'--queue-timeout': '5x' is not" in run("check", "--queue-timeout", "5x", code=2)


def test_help_needs_no_cluster_package():
    script = "import sys, modelfs.cli.cluster; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "modelfs.cli.cluster" in loaded and not {"modelfs.cluster", "ruamel.yaml"} & set(loaded)
