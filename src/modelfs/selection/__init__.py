"""Which of a revision's files to fetch, judged by their names and sizes alone. Pure."""

from modelfs.selection.formats import format_of
from modelfs.selection.needed import Selection
from modelfs.selection.patterns import choose
from modelfs.selection.shards import siblings, split_shard

__all__ = ["Selection", "choose", "format_of", "siblings", "split_shard"]
