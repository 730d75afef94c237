"""The tier's version 1 stays readable, and nothing damaged is taken for a record."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelfs.errors import Corrupt
from modelfs.shared import layout
from modelfs.shared.pointers import HUB_KINDS
from modelfs.store_settings import TIER_VERSION

COMMIT, DIGEST = "c" * 40, f"git-{'d' * 40}-6"
KEY = "refs/7fcbae3e86f3bae748cf140cbdca41cb8338988ab1d000d8f02c2a87b15d85b6"
STORED = (
    b'876b3db05c0a7f21\n{"repo":"Acme/tiny",'
    b'"commit":"cccccccccccccccccccccccccccccccccccccccc","modified":1.0,"seen":2.0}'
)


def test_version_1():
    pointer = layout.Pointer("Acme/tiny", COMMIT, 1, 2)
    assert (TIER_VERSION, layout.pointer("Acme/tiny", "main")) == ("v1", KEY)
    assert layout.decode(KEY, STORED, layout.Pointer) == pointer
    assert layout.decode(layout.pointer("Acme/tiny", "v2"), STORED, layout.Pointer) is None
    assert layout.decode(KEY, STORED, layout.Files) is None


@given(st.integers(0, len(STORED) - 1), st.integers(1, 255))
def test_a_damaged_record_is_none(at, flip):
    flipped = STORED[:at] + bytes([STORED[at] ^ flip]) + STORED[at + 1 :]
    for data in (flipped, STORED[:at]):
        assert layout.decode(KEY, data, layout.Pointer) is None


@pytest.mark.parametrize(
    "digests",
    [
        {"../outside": DIGEST},
        {"a": DIGEST, "a/b": DIGEST},
        {"a": "git-../../outside-1"},
        {"a": f"built-{'0' * 64}-1"},
    ],
)
def test_a_listing_that_the_hub_could_not_send_is_refused(digests):
    with pytest.raises(Corrupt):
        layout.Files(digests).listing(*HUB_KINDS)
