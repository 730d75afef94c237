"""A mount against a simple model, under any order of reads, commands and deaths."""

import errno
import os
import signal

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from modelfs import mounts
from modelfs.control import client, messages
from modelfs.errors import NoSpace
from tests.support.readers import MIB, content, eventually, fails

SIZE, ROOM = 6 * MIB, 3  # of each model's one file, which streams; and how many fit
LIMIT = ROOM * SIZE + 4 * MIB
MODELS = {f"acme/m{number}": content(SIZE, number) for number in range(5)}

repos = st.sampled_from(list(MODELS))
numbers = st.integers(0, 7)


class Machine(RuleBasedStateMachine):
    """The model is what is open and what is pinned. All else may be evicted at any time."""

    def __init__(self, fs, hub):
        super().__init__()
        self.fs, self.hub = fs, hub
        self.handles: list[tuple[str, int]] = []
        self.pinned: set[str] = set()
        self.whole: set[str] = set()  # known to be complete, and safe from eviction ever since
        self.deaths = 0

    @property
    def safe(self):
        return self.pinned | {repo for repo, _ in self.handles}

    def has_room_for(self, repo):
        return len(self.safe | {repo}) <= ROOM

    def ask(self, request, answer):
        return client.Client(mounts.mount_holding(self.fs.path)).call(request, answer)

    def cached(self):
        return {it.repo: it for it in self.ask(messages.ListModels(), list[messages.Model])}

    def fetch(self, repo, pin):
        request, before = messages.Prefetch(path(repo), pin=pin), self.hub.sent()
        if not self.has_room_for(repo):
            with pytest.raises(NoSpace):
                self.ask(request, messages.Fetched)
            return
        self.ask(request, messages.Fetched)
        assert self.cached()[repo].cached == SIZE
        if self.whole >= self.safe | {repo}:
            assert self.hub.sent() == before
        self.pinned |= {repo} if pin else set()
        self.whole |= {repo} & self.safe

    @rule(repo=repos)
    def open(self, repo):
        file = self.fs.model(repo) / "model.bin"
        if self.has_room_for(repo):
            self.handles.append((repo, os.open(file, os.O_RDONLY)))
        else:
            with fails(errno.ENOSPC):
                os.open(file, os.O_RDONLY)

    @precondition(lambda self: self.handles)
    @rule(number=numbers, at=st.integers(0, SIZE), length=st.sampled_from([1, MIB + 1, SIZE]))
    def read(self, number, at, length):
        repo, descriptor = self.handles[number % len(self.handles)]
        is_right = os.pread(descriptor, length, at) == MODELS[repo][at : at + length]
        assert is_right

    @precondition(lambda self: self.handles)
    @rule(number=numbers)
    def close(self, number):
        os.close(self.handles.pop(number % len(self.handles))[1])
        self.whole &= self.safe

    @rule(repo=repos)
    def pin(self, repo):
        self.fetch(repo, pin=True)

    @precondition(lambda self: self.pinned)
    @rule(number=numbers)
    def unpin(self, number):
        repo = sorted(self.pinned)[number % len(self.pinned)]
        self.ask(messages.Unpin(path(repo)), list[messages.Model])
        self.pinned.remove(repo)
        self.whole &= self.safe

    @rule(repo=repos)
    def rm(self, repo):
        if repo in self.cached():
            answer = self.ask(messages.Remove(path(repo)), messages.Removed)
            assert bool(answer.kept) == (repo in self.safe) == (repo in self.cached())

    @rule()
    def evict(self):
        for repo in MODELS:
            self.fetch(repo, pin=False)

    @precondition(lambda self: self.deaths < 2 and self.safe)
    @rule(ending=st.sampled_from([signal.SIGKILL, signal.SIGUSR2]))
    def crash_or_restart(self, ending):
        self.deaths += 1
        self.fs.replace(ending)

    @precondition(lambda self: self.deaths < 2 and self.pinned and not self.handles)
    @rule(crash=st.booleans())
    def mount_anew(self, crash):
        self.deaths += 1
        if crash:
            self.fs.kill()
        self.fs.stop()
        self.fs.start()

    @invariant()
    def agrees(self):
        def counts_agree():
            status = self.ask(messages.GetStatus(), messages.Status)
            counted = status.open_files, status.reserved // SIZE
            return counted == (len(self.handles), len(self.safe))

        eventually(counts_agree, 10)  # close() returns before the daemon hears of it
        cached = self.cached()
        assert {repo for repo, model in cached.items() if model.pinned} == self.pinned
        assert all(cached[repo].cached == SIZE for repo in self.whole)
        assert self.fs.disk_usage() <= LIMIT

    def teardown(self):
        while self.handles:
            self.close(0)
        while self.pinned:
            self.unpin(0)
        self.agrees()
        for repo in MODELS:
            self.rm(repo)
        assert not [*self.fs.cache.glob("blobs/*"), *self.fs.cache.glob("partial/*")]


def path(repo):
    return "models", *repo.split("/"), "main"


@pytest.mark.deadline(240)
@pytest.mark.parametrize("passthrough", [True, False])
def test_the_cache_agrees_with_its_model(mount, hub, passthrough):
    for repo, data in MODELS.items():
        hub.commit(repo, {"model.bin": data})
    fs = mount(kept=True, limit=LIMIT, passthrough=passthrough)
    quick = settings(
        max_examples=4,
        stateful_step_count=30,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(fs, hub), settings=quick)
