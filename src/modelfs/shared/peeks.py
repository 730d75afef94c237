"""When a host may ask the origin for a few blocks of a revision, without filling the file.

Every load starts like a header read. If all hosts went ahead, each would fetch those blocks. So one
scouts, and the others hold off for a moment to see whether it goes on to fill the files.
"""

import time
from collections.abc import Collection

import trio

from modelfs.shared.lease import Lease
from modelfs.shared.shelf import Area

_IDLE = 3  # seconds with no request, after which a scout gives up its claim
_LONGEST_SCOUTING = 15
_HOLD_OFF = 5
_PACE = 1  # seconds a block
_FORGET = 30


class Peeks:
    def __init__(self, area: Area, key: str, nursery: trio.Nursery) -> None:
        self.area = area
        self._nursery = nursery
        self._claim = Lease(area, key, nursery, _IDLE)
        self._scouting = False
        self._asked = 0.0
        self._behind_scout: float | None = None  # when the wait for it ends
        self._behind_filler: float | None = None  # when the next block is due

    async def is_clear(self, claim: bool) -> bool:
        """For a file that no other host is filling."""
        now = self._note_request()
        if self._scouting or (self._behind_scout and now >= self._behind_scout):
            return True
        if not await self._claim.take(claim=claim):
            self._behind_scout = self._behind_scout or now + _HOLD_OFF
            return False
        if self._claim.is_held and not self._scouting:
            self._scouting = True
            self._nursery.start_soon(self._scout)
        return True

    def is_due(self, waited: Collection[int]) -> bool:
        """For a file that another host is filling. The headers of many shards wait only once."""
        now = self._note_request()
        self._behind_filler = self._behind_filler or now + _HOLD_OFF
        if now < self._behind_filler:
            return False
        if 0 not in waited:
            self._behind_filler = now + _PACE
        return True

    def served(self) -> None:
        """A file has come from the tier, so the next is worth a wait too."""
        self._behind_filler = None

    def _note_request(self) -> float:
        if (now := time.monotonic()) - self._asked > _FORGET:
            self._behind_scout = self._behind_filler = None
        self._asked = now
        return now

    async def _scout(self) -> None:
        with trio.move_on_after(_LONGEST_SCOUTING) as scouting:
            while (left := self._asked + _IDLE - time.monotonic()) > 0:
                await trio.sleep(left)
        self._claim.release()
        self._scouting = False
        self._behind_scout = time.monotonic() if scouting.cancelled_caught else None
