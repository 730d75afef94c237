"""Which repos the host serves: the one place that judges by `allow` and `deny`.

It remembers what repos are called and never a verdict, so new patterns apply at once.
"""

import fnmatch
import functools
import re
from collections.abc import Callable

from modelfs.cache.catalog import Catalog, Revision, object_path
from modelfs.config import Config
from modelfs.engines.registry import Engine
from modelfs.errors import Blocked
from modelfs.origins.hub import Head
from modelfs.recent import Recent

_REMEMBER_NAME = 3600  # seconds; an old name may be taken again


@functools.lru_cache(maxsize=4)
def _compile(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """A pattern with no slash also stands for all the repos of that owner."""
    globs = [[pattern] if "/" in pattern else [pattern, f"{pattern}/*"] for pattern in patterns]
    either = ("|".join(map(fnmatch.translate, each)) for each in globs)
    return re.compile("|".join(f"(?P<_{n}>{each})" for n, each in enumerate(either)), re.I)


def matching(patterns: tuple[str, ...], name: str) -> str | None:
    """The first pattern that covers the name."""
    match = _compile(patterns).match(name) if patterns else None
    return patterns[int(match.lastgroup[1:])] if match and match.lastgroup else None


class Policy:
    def __init__(
        self, config: Config, catalog: Catalog, engine: Callable[[str], Engine | None]
    ) -> None:
        self._config = config
        self._catalog = catalog
        self._engine = engine
        self._heads = Recent[str, Head]()

    def require_name(self, name: str) -> None:
        """Before the Hub is asked. Only it can tell whether this is an allowed repo's old name."""
        if pattern := matching(self._config.deny, name):
            raise _denied(pattern, "this repo")
        if head := self._heads.get(name.lower()):
            self.require_repo(head.repo, head.restricted)

    def require_head(self, name: str, head: Head) -> None:
        """Once the Hub has said what the repo is called now."""
        self._heads.put(name.lower(), head, _REMEMBER_NAME)
        self.require_repo(head.repo, head.restricted)

    def require(self, revision: Revision) -> None:
        """For a model's files or an engine's. The relay's threads may call it."""
        if not revision.engine:
            self.require_repo(revision.repo, revision.restricted)
        elif engine := self._engine(revision.engine):
            self.require_engine(engine)

    def require_engine(self, engine: Engine) -> None:
        self.require_repo(engine.spec.repo, engine.state.restricted)

    def blocks(self, revision: Revision) -> bool:
        try:
            self.require(revision)
        except Blocked:
            return True
        return False

    def require_repo(self, repo: str, private: bool) -> None:
        allow, deny = self._config.allow, self._config.deny
        if not (allow or deny) or object_path(repo):  # a store is allowed by being in the config
            return
        head = self._heads.get(repo.lower())
        own = dict.fromkeys([repo, head.repo if head else repo])
        private |= bool(head and head.restricted)
        revisions = self._catalog.repos.get(repo.lower(), {}).values()
        for name in (*own, *(ref.name for revision in revisions for ref in revision.refs)):
            if pattern := matching(deny, name):
                raise _denied(None, "this repo") if private else _denied(pattern, name)
        # Not by old names: the repo may have gone to another owner.
        if allow and not any(matching(allow, name) for name in own):
            raise Blocked(
                f"no pattern in the config's allow list covers {'this repo' if private else repo}",
                "ask the host's operator to add one",
            )


def _denied(pattern: str | None, name: str) -> Blocked:
    which = f"the pattern {pattern}" if pattern else "a pattern"
    return Blocked(
        f"{which} in the config's deny list covers {name}", "ask the host's operator to remove it"
    )
