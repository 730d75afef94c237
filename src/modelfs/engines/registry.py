"""The engines that the host knows, built or not. A spec stays until it is forgotten."""

from dataclasses import dataclass, field

import msgspec

from modelfs.cache import Cache
from modelfs.cache.blob import disk_cost
from modelfs.cache.catalog import Revision, object_path
from modelfs.cache.entries import Entry, Hold
from modelfs.engines.spec import Spec
from modelfs.errors import Busy
from modelfs.units import KIB

MAX_SPECS = 10_000
MAX_LOG = 64 * KIB


class State(msgspec.Struct):
    restricted: bool
    revision: str | None = None  # the key of its last build's files
    seconds: float | None = None
    failure: str | None = None  # of the last build
    failures: int = 0  # in a row
    retry_at: float = 0
    running: bool = False  # found at start, it means that the daemon died


_SPEC, _STATE = msgspec.json.Decoder(Spec), msgspec.json.Decoder(State)


@dataclass(eq=False)
class Engine:
    spec: Spec
    state: State
    activity: str | None = None  # "queued" or "building"
    log: bytearray = field(default_factory=bytearray)  # the end of it, while it is building
    log_end: int = 0
    started: float = 0  # its last build, by the monotonic clock
    lacked: int = 0  # room, for want of which its last build was given up

    @property
    def path(self) -> str:
        return f"engines/{self.spec.hash}"

    @property
    def source(self) -> str:
        """Its model's repo id, or the path in the mount of its object or prefix."""
        return "/".join(object_path(self.spec.repo)).rstrip("/") or self.spec.repo

    def write_log(self, data: bytes) -> None:
        self.log += data
        self.log_end += len(data)
        del self.log[:-MAX_LOG]


class Registry:
    def __init__(self, cache: Cache) -> None:
        self.engines: dict[str, Engine] = {}
        self._cache = cache
        self._of_repo: dict[str, set[Engine]] = {}  # may hold some that have changed repo
        query = "SELECT hash, spec, state, length(log) FROM engines"
        for key, spec, state, end in cache.index.read(query):
            try:
                engine = Engine(_SPEC.decode(spec), _STATE.decode(state), log_end=end)
            except msgspec.DecodeError:  # and it has no record
                cache.index.write("DELETE FROM engines WHERE hash = ?", key)
                continue
            self.engines[engine.spec.hash] = engine
            self._of_repo.setdefault(engine.spec.repo, set()).add(engine)
        cache.catalog.on_restrict = self._restrict

    def add(self, spec: Spec, restricted: bool, *, replace: bool) -> Engine:
        """The same content from a public repo makes a private engine public, never the reverse.

        `replace` lets the next build use this spec's repo, and its options that the hash ignores.
        """
        engine = self.engines.get(spec.hash)
        if engine is None:
            if len(self.engines) >= MAX_SPECS:
                raise Busy(f"the host knows {MAX_SPECS:,} engines", "run modelfs engine forget")
            room = 2 * disk_cost(len(msgspec.json.encode(spec)))  # its row and its record
            with self._cache.budget.promised(room, disk=False):
                engine = self.engines[spec.hash] = Engine(spec, State(restricted))
        elif engine.state.restricted and not restricted:
            if self.is_in_use(engine, 0) or self.evict(engine):  # its manifest names the repo
                return engine
            engine.spec, engine.state = spec, State(restricted)
        elif replace and engine.state.restricted == restricted and not self.entry(engine):
            engine.spec = spec
        else:
            return engine
        self.save(engine)
        return engine

    def save(self, engine: Engine) -> None:
        if self.engines.get(engine.spec.hash) is engine:
            self._of_repo.setdefault(engine.spec.repo, set()).add(engine)
            self._cache.index.write(
                "INSERT INTO engines VALUES (?1, ?2, ?3, x'') "
                "ON CONFLICT DO UPDATE SET spec = ?2, state = ?3",
                engine.spec.hash,
                msgspec.json.encode(engine.spec).decode(),
                msgspec.json.encode(engine.state).decode(),
            )

    def save_log(self, engine: Engine) -> None:
        update = "UPDATE engines SET log = ? WHERE hash = ?"
        self._cache.index.write(update, bytes(engine.log), engine.spec.hash)

    def log(self, engine: Engine) -> bytes:
        if engine.activity == "queued":
            return b""
        if engine.log or engine.activity:
            return bytes(engine.log)
        rows = self._cache.index.read("SELECT log FROM engines WHERE hash = ?", engine.spec.hash)
        return b"".join(log for (log,) in rows)

    def forget(self, engine: Engine) -> None:
        del self.engines[engine.spec.hash]
        self._of_repo[engine.spec.repo].discard(engine)
        self._cache.index.write("DELETE FROM engines WHERE hash = ?", engine.spec.hash)

    def entry(self, engine: Engine) -> Entry | None:
        return self._cache.entries.by_key.get(engine.state.revision or "/")

    def is_in_use(self, engine: Engine, within: float) -> bool:
        key = engine.state.revision or "/"
        return bool(engine.activity) or self._cache.entries.is_in_use(key, within)

    def built(self, engine: Engine) -> Revision | None:
        """Its files, if every one is in the cache."""
        cache, entry = self._cache, self.entry(engine)
        if not entry or not (revision := cache.catalog.revisions.get(entry.key)):
            return None
        if entry.whole is None:
            digests = (file.digest for file in cache.catalog.listing(revision).files)
            entry.whole = all(d in entry.files and d in cache.store.blobs for d in digests)
        return revision if entry.whole else None

    def evict(self, engine: Engine) -> list[Hold]:
        """Remove its files, unless some are held: then return those holds."""
        if entry := self.entry(engine):
            if entry.holds:
                return list(entry.holds)
            self._cache.entries.clear(entry)
        return []

    def close_those_of(self, model: Revision) -> None:
        for engine in self._of_repo.get(model.repo, ()):
            if (engine.spec.repo, engine.spec.commit) == (model.repo, model.commit):
                self._restrict_one(engine, True)

    def _restrict(self, repo: str, commit: str, restricted: bool) -> None:
        for engine in self._of_repo.get(repo, ()):
            if engine.spec.repo == repo and (restricted or engine.spec.commit == commit):
                self._restrict_one(engine, restricted)

    def _restrict_one(self, engine: Engine, restricted: bool) -> None:
        if engine.state.restricted != restricted:
            engine.state.restricted = restricted
            self.save(engine)
            if revision := self._cache.catalog.revisions.get(engine.state.revision or ""):
                self._cache.catalog.restrict_one(revision, restricted)
