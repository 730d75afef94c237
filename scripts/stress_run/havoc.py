"""What goes wrong during a run: faults of the origin that pass, and the ends of the daemon."""

import random
import signal
import threading
import time
from collections import Counter

from stress_run.world import FLIPS, Model
from tests.support.faults import Fault
from tests.support.hub import Flip, Hub, Reset, Stall, Status
from tests.support.mount import STOP_SECONDS, Mount
from tests.support.readers import MIB


class Weather(threading.Thread):
    def __init__(self, hub: Hub, models: list[Model], seed: int):
        super().__init__(daemon=True)
        self._hub, self._dice = hub, random.Random(seed)
        self._flipped = [model for model in models if model.flipped]
        self._faults: list[tuple[str, Fault]] = []
        self._over = threading.Event()

    def run(self) -> None:
        hub, dice = self._hub, self._dice
        hub.url_lifetime = 2
        hub.shape(latency=0.005, total=60e6)
        passing = {
            "stalls": lambda: ("content", Stall(dice.randrange(MIB))),
            "resets": lambda: ("content", Reset(dice.randrange(MIB))),
            "429s": lambda: ("any", Status(429, {"Retry-After": "1"})),
            "expired URLs": lambda: ("cdn", Status(403, body=b"Request has expired")),
            "503s": lambda: ("any", Status(503)),
        }
        latest: dict[object, Fault] = {}

        def arm(key: object, name: str, kind: str, action, path: str | None = None) -> None:
            if key not in latest or latest[key].hits:
                # Some requests go through first, or a lone one would meet a fault at every try.
                after = dice.randrange(3) if path else dice.randint(3, 12)
                latest[key] = hub.fault(kind, action, times=1, path=path, after=after)
                self._faults.append((name, latest[key]))

        while not self._over.wait(0.3):
            name = dice.choice(list(passing))
            arm(name, name, *passing[name]())
            model, file = dice.choice(self._flipped), dice.choice(list(FLIPS))
            oid = hub.repo(model.repo).find("main").files[file].lfs_oid
            arm(oid, "flips", "content", Flip(FLIPS[file]), oid)

    def clear(self) -> Counter[str]:
        """How often each fault struck."""
        self._over.set()
        self.join()
        self._hub.clear_faults()
        self._hub.shape()
        self._hub.url_lifetime = 3600
        hits = Counter[str]()
        for name, fault in self._faults:
            hits[name] += fault.hits
        return hits


class Killer:
    def __init__(self, fs: Mount, seed: int):
        self.ends = Counter[str]()
        self.deaths = 0  # that were not our doing
        self._fs, self._dice = fs, random.Random(seed)
        self._start_up = 1.0

    @property
    def kills(self) -> int:
        return self.ends.total() - self.ends["SIGUSR2"]

    def strike(self) -> None:
        """End the daemon, and return when another is ready."""
        turn = self.ends.total()
        if turn % 5 == 1:
            self._end("SIGUSR2", signal.SIGUSR2)
        else:
            self._end("SIGKILL", signal.SIGKILL)
        if turn % 5 == 2:  # most of a start goes on imports, and its end takes the mount over
            self._fs.start(wait=False)
            time.sleep(self._start_up * self._dice.uniform(0.7, 1))
            self._end("SIGKILL while starting", signal.SIGKILL)
        began = time.monotonic()
        self._fs.start()
        self._start_up = time.monotonic() - began

    def _end(self, name: str, number: int) -> None:
        self._fs.process.send_signal(number)
        status = self._fs.process.wait(STOP_SECONDS)
        self.deaths += status != (0 if number == signal.SIGUSR2 else -number)
        self.ends[name] += 1
