"""Runs the checks inside the guest of scripts/vm, and prints a verdict for each."""

import json
import signal
import time
import traceback
from pathlib import Path

from scripts.vm_guest import checks, machine
from tests.support.hub import Hub

CHOSEN = Path("/root/chosen")
VERDICTS = Path("/root/verdicts.json")  # those from before the reboot
DEADLINE = 900  # seconds for one check


def give_up(*_: object) -> None:
    machine.abort_mount()
    raise TimeoutError(f"no verdict in {DEADLINE} s")


def passes(name: str, hub: Hub) -> bool:
    began = time.monotonic()
    signal.alarm(DEADLINE)
    try:
        checks.ALL[name](hub)
    except Exception:
        log = machine.sh("journalctl -u modelfs -n 40 -o short-monotonic")
        print(f"FAIL  {name}\n{traceback.format_exc()}{log}")
        return False
    finally:
        signal.alarm(0)
        hub.clear_faults()
    print(f"pass  {name} ({time.monotonic() - began:.0f} s)")
    return True


def main() -> None:
    chosen = CHOSEN.read_text().split()
    if unknown := set(chosen) - set(checks.ALL):
        return print(f"no check is named {', '.join(unknown)}; there are: {', '.join(checks.ALL)}")
    print(machine.sh("uname -sr; systemctl --version | sed 1q"), end="")
    signal.signal(signal.SIGALRM, give_up)
    verdicts = json.loads(VERDICTS.read_text()) if VERDICTS.exists() else {}
    with Hub() as hub:
        checks.fill(hub)
        for name in checks.ALL:
            if name not in verdicts and (not chosen or name in ("install", *chosen)):
                verdicts[name] = passes(name, hub)
                VERDICTS.write_text(json.dumps(verdicts))
    failed = [name for name, passed in verdicts.items() if not passed]
    print(f"failed: {', '.join(failed)}" if failed else "all passed")


main()
