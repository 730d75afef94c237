"""Every way to write a TARGET."""

from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelfs import mounts, names, targets
from modelfs.errors import BadInput

quick = settings(derandomize=True, deadline=None, database=None, max_examples=200)

id_parts = st.from_regex(r"[A-Z0-9_][\w.-]{0,8}[a-z0-9]", fullmatch=True).filter(names.is_id_part)
revs = st.text("ab1./%#@ é-", min_size=1, max_size=12).filter(names.is_rev)
files = st.lists(st.text("ab%#?@ é[", min_size=1, max_size=5), max_size=3)


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2.5-7B"),
        ("  o/n/ \n", "o/n"),
        ("gpt2", "gpt2"),
        ("gpt2@v1.0", "gpt2@v1.0"),
        ("o/n@refs/pr/4", "o/n@refs%2Fpr%2F4"),
        ("o/n@refs%2fpr%2f4/", "o/n@refs%2Fpr%2F4"),
        ("o/n@fix#1", "o/n@fix#1"),
        ("o/n@a%2520b", "o/n@a%2520b"),
        ("my.org/n@feature/x", "my.org/n@feature%2Fx"),
        ("o/n/main/unet/config.json", "o/n/main/unet/config.json"),
        ("models/o/n/main", "o/n/main"),
        ("https://huggingface.co/o/n", "o/n"),
        ("HTTPS://www.huggingface.co/o/n.git/", "o/n"),
        ("huggingface.co/o/n?library=transformers#usage", "o/n"),
        ("hf.co/gpt2", "gpt2"),
        ("hf.co/gpt2/tree/main", "gpt2@main"),
        ("hf.co/o/tree/tree/main", "o/tree@main"),
        ("hf-mirror.com/o/n/tree/v2/unet/", "o/n@v2/unet"),
        ("localhost:8080/o/n", "o/n"),
        ("https://hf.co/o/n/blob/main/a%20b.json#L3", "o/n@main/a b.json"),
        ("https://hf.co/o/n/resolve/refs%2Fpr%2F4/m.bin?download=true", "o/n@refs%2Fpr%2F4/m.bin"),
        ("https://hf.co/o/n/tree/refs/pr/4/unet", "o/n@refs%2Fpr%2F4/unet"),
        ("https://hf.co/o/n/commit/0123abc", "o/n@0123abc"),
        ("https://hf.co/o/n/discussions/4/files", "o/n@refs%2Fpr%2F4"),
        ("https://proxy.test/api/hub/o/n/tree/main", "o/n@main"),
        ("hf://o/n", "o/n"),
        ("hf://o/n/config.json", "o/n@main/config.json"),
        ("hf://models/o/n@refs/pr/4/unet/x", "o/n@refs%2Fpr%2F4/unet/x"),
        ("hf://gpt2@v1/config.json", "gpt2@v1/config.json"),
    ],
)
def test_names(text, path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "https://proxy.test/api/hub/")
    assert targets.parse(text) == targets.Target(("models", *path.split("/")))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not a repo id"),
        ("o/n n", "not a repo id"),
        ("o/n/main@v1", "not a repo id"),
        ("https://huggingface.co/", "not a repo id"),
        ("o/n@", "not a revision"),
        ("o/n@../x", "not a revision"),
        ("o/n/main/../x", "not a file's path"),
        ("hf.co/o/n/blob/main/%2E%2E%2Fx", "not a file's path"),
        ("hf.co/o/n/config.json", "names no revision"),
        ("hf.co/o/n-GGUF:Q4_K_M", r"--include '\*Q4_K_M\*'"),
        ("https://huggingface.co/datasets/o/n", "datasets are not supported"),
        ("hf://spaces/o/n", "spaces are not supported"),
        ("gs://bucket/key", "gs:// targets are not supported"),
        ("s3://", "names no bucket"),
        ("ais:///key", "names no bucket"),
        ("s3://bucket/a//b", "has no path"),
        ("s3://bucket/../other/key", "has no path"),
        ("stores/nfs/bucket/./key", "has no path"),
        ("engines/0123456789ab/../x", "not a file's path"),
        ("o/n\udcff", "not valid text"),
    ],
)
def test_refusals(text, words):
    with pytest.raises(BadInput, match=words):
        targets.parse(text)


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("0123456789abcdef" * 4, f"engines/{'0123456789abcdef' * 4}"),
        (" 0123456789AB/\n", "engines/0123456789ab"),
        ("engines/0123456789ab/sub/model.onnx", "engines/0123456789ab/sub/model.onnx"),
        ("engines/by-name/mine/o/n/main", "engines/by-name/mine/o/n/main"),
        ("0123456789a", "models/0123456789a"),
        ("models/0123456789ab", "models/0123456789ab"),
        ("engines/v8", "models/engines/v8"),
    ],
)
def test_engines_are_told_from_repos(text, path):
    assert targets.parse(text).path == tuple(path.split("/"))


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("s3://bucket", "stores/s3/bucket"),
        (" S3://bucket/run 1/\n", "stores/s3/bucket/run 1"),
        ("ais://bucket/a+b%20c@d?e#é", "stores/ais/bucket/a+b%20c@d?e#é"),
        ("stores/nfs/bucket/key", "stores/nfs/bucket/key"),
        ("stores/name", "models/stores/name"),
        ("stores/name@refs/pr/4", "models/stores/name@refs%2Fpr%2F4"),
    ],
)
def test_objects_need_no_config_and_keys_are_literal(text, path):
    assert targets.parse(text).path == tuple(path.split("/"))


def test_a_refusal_repeats_no_secret_from_a_url():
    with pytest.raises(BadInput) as refusal:
        targets.parse("https://me:secret@huggingface.co/o/--?Signature=secret")
    assert "secret" not in str(refusal.value)


@quick
@given(id_parts, id_parts, revs, files)
def test_every_spelling_names_the_same_path(owner, name, rev, file):
    folder = ("models", owner, f"{name}@{names.encode(rev)}")
    encoded = quote(rev, safe="")
    assert targets.parse_name(f"{owner}/{name}@{encoded}") == folder
    assert targets.parse_name(f"{owner}/{name}@{rev.replace('%', '%25')}") == folder
    url = f"https://hf.co/{owner}/{name}/blob/{encoded}/{quote('/'.join(file))}"
    assert targets.parse_name(url) == (*folder, *file)
    assert targets.parse_name(f"hf://{owner}/{name}@{encoded}/{'/'.join(file)}") == (*folder, *file)


@quick
@given(st.lists(st.sampled_from(["hf://", "hf.co/", "o/n", "/tree/", "%2F", "%00", *"/@.%?#a "])))
def test_any_text_is_refused_or_stays_below_models(pieces):
    try:
        top, *rest = targets.parse_name("".join(pieces))
    except BadInput as error:
        assert error.remedy or "file's path" in error.cause
    else:
        assert top == "models" and rest
        assert not any(part in ("", ".", "..") or set(part) & {"/", "\0"} for part in rest)


@pytest.fixture
def place(tmp_path, monkeypatch):
    """A mount at mnt, a bind mount of one model at bound, and links into both."""
    table = [
        mounts.MountInfo(Path("/"), "/", "8:1", "ext4", "/dev/sda1", ()),
        mounts.MountInfo(tmp_path / "mnt", "/", "0:50", mounts.FS_TYPE, "socket", ()),
        mounts.MountInfo(tmp_path / "bound", "/models/o/n/main", "0:50", mounts.FS_TYPE, "s", ()),
    ]
    monkeypatch.setattr(mounts, "all_mounts", lambda: table)
    (tmp_path / "mnt/models").mkdir(parents=True)
    (tmp_path / "mnt/models/o").symlink_to("/followed-only-by-a-stat-inside-the-mount")
    (tmp_path / "models").symlink_to(tmp_path / "mnt/models")
    (tmp_path / "mine").symlink_to("models/o/n")
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        "{}/mnt/models/o/n/main/x",
        "/{}//models/o/n/main/x/",
        "./mine/main/x",
        "./mine/../n/./main/x",
        "~/bound/x",
    ],
)
def test_paths(place, text):
    target = targets.parse(text.format(place))
    assert target.path == ("models", "o", "n", "main", "x")
    assert target.mount.device == "0:50"


@pytest.mark.parametrize(
    ("text", "words"),
    [(".", "not in a modelfs mount"), ("./mnt/../x", "not in a modelfs"), ("./loop", "too many")],
)
def test_paths_that_lead_elsewhere(place, text, words):
    with pytest.raises(BadInput, match=words):
        targets.parse(text)
