"""Runs a recipe's programs in the sandbox, and finds out which tools the host has."""

import platform
from collections.abc import Callable, Sequence
from pathlib import Path

import trio

from modelfs.engines import gpu, sandbox
from modelfs.engines.spec import Tools
from modelfs.errors import ModelfsError
from modelfs.flights import Flights
from modelfs.recipes import Recipe
from modelfs.units import KIB, MIB

_PROBE_TIMEOUT = 120
_MAX_VERSION = 4 * KIB


def tail(output: bytes, lines: int) -> str:
    """The end of a program's output, on one line."""
    text = output[-2 * KIB :].decode(errors="replace")
    return " | ".join([line.strip() for line in text.splitlines() if line.strip()][-lines:])


class Toolbox:
    def __init__(
        self, mount: Path, hidden: Callable[[], Sequence[Path]], nursery: trio.Nursery
    ) -> None:
        self._mount = mount
        self._hidden = hidden
        self._probes = Flights[Tools](nursery)

    async def run(
        self,
        recipe: Recipe,
        argv: Sequence[str],
        output: Callable[[bytes], None],
        work: Path | None = None,
        max_file_size: int = 64 * MIB,
    ) -> int:
        box = sandbox.Box(
            work=work,
            hidden=self._hidden(),
            mount=self._mount,
            reads=recipe.reads,
            network=recipe.network,
            env=recipe.env,
            max_file_size=max_file_size,
        )
        return await sandbox.run(argv, box, output)

    async def tools(self, recipe: Recipe) -> Tools:
        return await self._probes.join(recipe.name, lambda: self._probe(recipe)).result()

    async def _probe(self, recipe: Recipe) -> Tools:
        card = None
        if recipe.gpu:
            model, capability = await trio.to_thread.run_sync(gpu.identity, abandon_on_cancel=True)
            card = f"{model}, compute capability {capability}"
        return Tools(recipe.identity, await self._version(recipe), platform.machine(), card)

    async def _version(self, recipe: Recipe) -> str:
        output = bytearray()

        def keep(data: bytes) -> None:
            output.extend(data)
            del output[: -_MAX_VERSION - 1]

        what = f"the version probe of the recipe {recipe.name}"
        with trio.move_on_after(_PROBE_TIMEOUT):
            if await self.run(recipe, recipe.version, keep) != 0:
                raise ModelfsError(f"{what} failed: {tail(bytes(output), 3) or 'no output'}")
            if not output.strip() or len(output) > _MAX_VERSION:
                raise ModelfsError(f"{what} must print a version, in at most 4 KiB")
            return output.decode(errors="replace").strip()
        raise ModelfsError(f"{what} did not end in {_PROBE_TIMEOUT} s")
