"""What `modelfs top` draws."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.console import Group
from rich.text import Text

from modelfs import names
from modelfs.cli import output
from modelfs.cli.progress import Rate
from modelfs.control import messages
from modelfs.errors import ModelfsError, printable
from modelfs.units import format_size

_COMMIT = re.compile(r"@([0-9a-f]{7})[0-9a-f]{33,57}$")
_COMMIT_FOLDER = re.compile(r"/[0-9a-f]{40,64}(?=/)")
_GAP = "  "
_LEAST_NAME = 24
_WIDE = 110  # columns
_PLAIN_ROWS = 20  # of what is evicted next

Cell = str | Text


@dataclass(frozen=True)
class _Section:
    head: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    right: Sequence[int]  # columns of numbers
    empty: str


@dataclass(frozen=True)
class _Look:
    activity: messages.Activity
    rates: list[float | None]  # of each transfer
    link: float | None


class View:
    """One thread may update it while another draws it."""

    def __init__(self, activity: messages.Activity) -> None:
        self.error: ModelfsError | None = None
        self._rates: dict[object, Rate] = {}
        self.update(activity)

    def update(self, activity: messages.Activity) -> None:
        status, seen = activity.status, Counter[tuple[str, int]]()
        done: dict[object, int] = {status.pid: status.fetched_bytes}
        for transfer in status.transfers:
            seen[key := (transfer.path, transfer.size)] += 1  # private ones share a path
            done[key, seen[key]] = transfer.cached
        self._rates = {key: self._rates.get(key) or Rate() for key in done}
        link, *rates = (self._rates[key].note(size) for key, size in done.items())
        self._look, self.error = _Look(activity, rates, link), None

    def render(self, width: int, height: int | None) -> Group:
        """With no height, it is as long as it needs to be."""
        look = self._look
        activity = look.activity
        lines = _header(look, width, self.error, keys=height is not None)
        sections = [
            _transfers(look, width),
            _builds(activity.builds),
            _holders(activity.holders),
            _next_out(activity.next_out if height else activity.next_out[:_PLAIN_ROWS]),
        ]
        shares = [max(1, len(section.rows)) for section in sections]
        spaced = height is None or height >= 20
        if height is not None:
            shares = _share(shares, height - len(lines) - len(sections) * (1 + spaced))
        for section, rows in zip(sections, shares, strict=True):
            lines += [Text()] * spaced + _table(section, rows, width, fill=height is not None)
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return Group(*lines[:height])


def _header(look: _Look, width: int, error: ModelfsError | None, keys: bool) -> list[Text]:
    status = look.activity.status
    facts = [status.mount, status.read_path, "offline" if status.offline else status.endpoint]
    title = Text.assemble(("modelfs", "bold"), _GAP, printable(_GAP.join(facts)))
    if keys:
        title.truncate(max(1, width - 9), overflow="ellipsis", pad=True)
        title.append("  q quits", "dim")
    held = min(status.reserved, status.limit)
    bar = _bar(20 if width < _WIDE else 40, status.limit, (held, "magenta"), (status.used, "cyan"))
    use = f"{format_size(status.used)} of {format_size(status.limit)} used, "
    traffic = [
        f"{format_size(look.link or 0)}/s",
        f"{format_size(status.fetched_bytes)} since start",
        output.count(status.models, "model"),
        f"{output.count(status.open_files, 'file')} open",
    ]
    lines = [
        title,
        Text.assemble("cache    ", bar, _GAP, use, (f"{format_size(held)} reserved", "magenta")),
        Text(f"fetching {', '.join(traffic)}"),
    ]
    if failing := [pin for pin in status.pins if pin.error]:
        which = f"{output.count(len(failing), 'pin')} failing; {failing[0].target}"
        lines.append(Text(printable(f"config   {which}: {failing[0].error}"), "yellow"))
    if error:
        lines.append(Text(printable(f"stale    {error}"), "bold red"))
    return lines


def _bar(width: int, total: int, *parts: tuple[int, str]) -> Text:
    """Each part is drawn from where the one before it ends up to its own value."""
    bar = Text()
    for value, style in parts:
        bar.append("━" * (min(width, round(width * value / max(total, 1))) - len(bar)), style)
    return bar.append("─" * (width - len(bar)), "dim")


def _transfers(look: _Look, width: int) -> _Section:
    rows: list[Sequence[Cell]] = []
    pairs = zip(look.activity.status.transfers, look.rates, strict=True)
    for each, rate in sorted(pairs, key=lambda p: (not p[0].error, not p[1], -p[0].size)):
        name = _COMMIT_FOLDER.sub("", each.path).removeprefix(f"{names.MODELS}/")
        done = _bar(6 if width < _WIDE else 20, each.size, (each.cached, "green"))
        done.append(f" {100 * each.cached // max(each.size, 1):3}%")
        speed = f"{format_size(rate)}/s" if rate else "-"
        eta = output.span((each.size - each.cached) / rate) if rate else "-"
        rows.append((name, done, format_size(each.size), speed, eta, str(each.waiting or "-")))
        if each.error:
            rows.append((Text(printable(f"  {each.error}"), "red"),))
    head = ("TRANSFER", "DONE", "SIZE", "RATE", "ETA", "WAIT")
    return _Section(head, rows, (2, 3, 4, 5), "nothing is being fetched")


def _builds(builds: list[messages.Build]) -> _Section:
    rows = [
        (b.name, "queued" if b.seconds is None else output.span(b.seconds), b.last_line)
        for b in builds
    ]
    return _Section(("BUILD", "TIME", "LAST LINE"), rows, (1,), "nothing is being built")


def _holders(holders: list[messages.Holder]) -> _Section:
    rows = [
        (_short(each.name), each.process or "a pin", str(each.files), format_size(each.size))
        for each in holders
    ]
    return _Section(("HELD", "BY", "FILES", "SIZE"), rows, (2, 3), "nothing is open or pinned")


def _next_out(idle: list[messages.Idle]) -> _Section:
    rows = [
        (_short(each.name), output.ago(each.last_used), format_size(each.size)) for each in idle
    ]
    return _Section(("EVICTED NEXT", "USED", "SIZE"), rows, (1, 2), "nothing is idle")


def _short(name: str) -> str:
    return _COMMIT.sub(r"@\1", name)


def _share(wanted: list[int], room: int) -> list[int]:
    """Deal lines out in turn, and at least one to each."""
    shares = [1] * len(wanted)
    while sum(shares) < room and shares != wanted:
        unmet = (n for n, share in enumerate(shares) if share < wanted[n])
        shares[min(unmet, key=shares.__getitem__)] += 1
    return shares


def _table(section: _Section, most: int, width: int, fill: bool) -> list[Text]:
    """The first column gives way first, then the last. A row of one cell spans them all."""
    shown = section.rows if len(section.rows) <= most else section.rows[: max(1, most - 1)]
    rows = [
        [Text(printable(cell)) if isinstance(cell, str) else cell.copy() for cell in row]
        for row in (section.head, *shown)
    ]
    columns = zip(*(row for row in rows if len(row) > 1), strict=True)
    widths = [max(cell.cell_len for cell in column) for column in columns]
    room = width - sum(widths[1:]) - len(_GAP) * (len(widths) - 1)
    least = min(widths[0], _LEAST_NAME if len(widths) - 1 in section.right else width * 3 // 5)
    widths[0] = max(least, min(room, max(widths[0], room - width + _WIDE if fill else 0)))
    lines = [_line(row, widths, section.right) if len(row) > 1 else row[0] for row in rows]
    lines[0].align("left", width if fill else len(lines[0]))
    lines[0].stylize("reverse")
    if not section.rows:
        lines.append(Text(section.empty, "dim"))
    elif len(shown) < min(most, len(section.rows)):
        rest = sum(len(row) > 1 for row in section.rows[len(shown) :])
        lines.append(Text(f"and {rest} more", "dim"))
    return lines


def _line(cells: list[Text], widths: list[int], right: Sequence[int]) -> Text:
    cells[0] = Text(_shorten(cells[0].plain, widths[0]))
    for number, (cell, width) in enumerate(zip(cells, widths, strict=True)):
        cell.align("right" if number in right else "left", width)
    line = Text(_GAP).join(cells)
    line.rstrip()
    return line


def _shorten(name: str, width: int) -> str:
    """Names differ at both ends: by their repo, and by their shard or commit."""
    if cell_len(name) <= width:
        return name
    end = set_cell_size(name[::-1], width // 2)[::-1]
    return f"{set_cell_size(name, width - width // 2 - 1)}…{end}"
