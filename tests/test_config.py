"""Settings as people write them, and where each one comes from."""

import dataclasses
import os
import re
from pathlib import Path

import pytest

from modelfs import config
from modelfs.errors import BadInput

DOCS = Path(__file__).parent.parent / "docs"


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("MODELFS_") or name == "CACHE_DIRECTORY":
            monkeypatch.delenv(name)
    monkeypatch.setattr(config, "SYSTEM_FILE", tmp_path / "system.toml")


@pytest.fixture
def load(tmp_path):
    def loaded(text, **flags):
        file = tmp_path / "config.toml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return config.load(file, flags)

    return loaded


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("limit", '"500GB"', 500 * 10**9),
        ("limit", '" 500 g "', 500 * 10**9),
        ("limit", '"0.5TiB"', 1 << 39),
        ("limit", '"300Mi"', 300 << 20),
        ("limit", "5_000_000", 5 * 10**6),
        ("min_free", "0", 0),
        ("bandwidth", '"100MB/s"', 10**8),
        ("bandwidth", "0", 0),
        ("branch_ttl", '"1h30m"', 5400),
        ("branch_ttl", '"5 Minutes"', 300),
        ("branch_ttl", "90", 90),
        ("open_timeout", '"250ms"', 0.25),
        ("build_backoff", "0.5", 0.5),
        ("builds", '"4"', 4),
        ("max_engines", "10", 10),
        ("verify_first", "true", True),
        ("passthrough", '"Off"', False),
        ("allow", '[" Acme/* ", "lab/", "*/*-GGUF"]', ("Acme/*", "lab", "*/*-GGUF")),
        ("deny", '["https://huggingface.co/o/n/", "hf://o/*", "/models/p"]', ("o/n", "o/*", "p")),
        ("deny", '"o/n, o/m*"', ("o/n", "o/m*")),
        ("deny", "[]", ()),
    ],
)
def test_values(load, key, written, value):
    assert getattr(load(f"{key} = {written}"), key) == value


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('limit = "lots"', "limit: 'lots' is not a size"),
        ('limit = "-5GB"', "limit: '-5GB' is not a size"),
        ("limit = 500", "limit: '500' is out of range"),
        ("\nlimit = 500GB", "line 2.*need quotes"),
        ('limit = ["1GB"]', "limit: expected one value"),
        ('limt = "1GB"', "limt: no such setting; did you mean limit?"),
        ("[recipe.mine]", "recipe: no such setting; did you mean recipes?"),
        ('bandwidth = "100Mb/s"', "bandwidth: .* could mean bits or bytes"),
        ('branch_ttl = "5 weeks"', "branch_ttl: .* is not a duration"),
        ("read_timeout = 0", "read_timeout: '0' is out of range"),
        ("builds = 0", "builds: '0' is out of range"),
        ("builds = 1.5", "builds: '1.5' is not a whole number"),
        ('verify_first = "maybe"', "verify_first: 'maybe' is neither"),
        ('[recipes.mine]\ncommand = "make"', "recipes.mine: command: expected a list"),
        ('limit =\u00a0"1GB"', "line 1.* that is a no-break space"),
        ("deny = [\u201cacme\u201d]", "line 1.* that is a left double quotation mark"),
        ("```toml\nbuilds = 1\n```", "line 1.* remove the Markdown fence"),
        ("deny = [acme/*]", "line 1.*need quotes"),
        ("allow = []", "allow: an empty list could mean every repo or none"),
        ("deny = true", "deny: expected a list"),
        ("deny = [5]", "deny: expected text in quotes"),
        ('deny = [""]', "deny: '' is not a pattern"),
        ('deny = ["^acme/.*$"]', "deny: .* is not a pattern"),
        ('deny = ["hf.co/acme/v?-big"]', "deny: .* is not a pattern"),
        ('deny = ["o/n@main"]', "deny: 'o/n@main' names a revision or a file"),
        ('pins = ["o/n n"]', "pins: 'o/n n' is not a repo id"),
        ('pins = ["/mnt/modelfs/models/o/n"]', "pins: .* is a path"),
        ('pins = [{ include = "*" }]', "pins: a pin has no target"),
        ('[[pins]]\ntarget = "o/n"\ninclud = "*"', "pins: includ: .* did you mean include?"),
        ('limit = "1GB"'.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_mistakes_are_named_with_their_place(load, tmp_path, text, words):
    with pytest.raises(BadInput, match=f"^{tmp_path}/config.toml.* {words}"):
        load(text)


def test_pins_are_targets_or_tables(load, monkeypatch):
    pins = load('pins = [" hf.co/o/n/tree/v2/ ", { target = "o/q", include = "* Q4*" }]').pins
    assert [(pin.path, pin.include) for pin in pins] == [
        (("models", "o", "n@v2"), ()),
        (("models", "o", "q"), ("* Q4*",)),
    ]
    monkeypatch.setenv("MODELFS_PINS", "o/a, o/b@v1")
    assert [pin.text for pin in load('pins = ["o/n"]').pins] == ["o/a", "o/b@v1"]


def test_a_file_from_windows(load):
    loaded = load('\ufefflimit = "1GB"\r\n\r\n[recipes.onnxruntime]\r\ntimeout = "5m"\r\n')
    assert (loaded.limit, loaded.recipes["onnxruntime"].timeout) == (10**9, 300)


def test_flags_beat_the_environment_which_beats_the_file(load, monkeypatch):
    monkeypatch.setenv("CACHE_DIRECTORY", "/unit")
    monkeypatch.setenv("MODELFS_CACHE_DIR", "")
    assert load("").cache_dir == Path("/unit")
    assert load('cache_dir = "/file"', cache_dir=None).cache_dir == Path("/file")
    monkeypatch.setenv("MODELFS_CACHE_DIR", "/variable")
    assert load('cache_dir = "/file"').cache_dir == Path("/variable")
    assert load('cache_dir = "/file"', cache_dir="/flag").cache_dir == Path("/flag")


def test_a_wrong_variable_is_named_even_if_a_flag_beats_it(load, monkeypatch):
    monkeypatch.setenv("MODELFS_LIMIT", "big")
    with pytest.raises(BadInput, match=r"^MODELFS_LIMIT: 'big'"):
        load("", limit="1GB")


def test_which_file_is_read(load, monkeypatch, tmp_path):
    assert config.load(None, {}).builds == 1
    config.SYSTEM_FILE.write_text("builds = 2")
    assert config.load(None, {}).builds == 2
    monkeypatch.setenv("MODELFS_CONFIG", str(tmp_path / "named.toml"))
    with pytest.raises(BadInput, match=r"cannot read .*named\.toml"):
        config.load(None, {})
    (tmp_path / "named.toml").write_text("builds = 3")
    assert config.load(None, {}).builds == 3
    assert load("").builds == 1


def test_a_relative_cache_lies_beside_the_file(load, tmp_path):
    assert load('cache_dir = "cache"').cache_dir == tmp_path / "cache"
    assert load('cache_dir = "~/cache"').cache_dir == Path.home() / "cache"


def test_the_manual_has_every_setting_and_its_examples_load(load):
    manual = (DOCS / "configuration.md").read_text() + (DOCS / "recipes.md").read_text()
    for setting in dataclasses.fields(config.Config):
        assert f"| `{setting.name}` |" in manual
    for recipe in config.Config().recipes.values():
        assert all(f"`{name}`" in manual for name in (recipe.name, *recipe.options))
    examples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert examples and all(load(example).recipes for example in examples)
