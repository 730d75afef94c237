"""The repos from which a model's configs take code. Pure."""

import json

from modelfs import names

MAX_SIZE = 16 << 20


def may_name_code(path: str, size: int) -> bool:
    """config.json, tokenizer_config.json, preprocessor_config.json and their like."""
    return path.endswith("config.json") and size <= MAX_SIZE


def repos(config: bytes) -> set[str]:
    """Those in `auto_map`, whose values are `[repo--]module.Class` or lists of such."""
    try:
        values = json.loads(config)["auto_map"] if b'"auto_map"' in config else []
    except ValueError, LookupError, TypeError, RecursionError:
        return set()
    found = set()
    for value in values.values() if isinstance(values, dict) else [values]:
        for name in value if isinstance(value, list) else [value]:
            repo, dashes, _ = name.partition("--") if isinstance(name, str) else ("", "", "")
            if dashes and names.is_repo_id(repo):
                found.add(repo)
    return found
