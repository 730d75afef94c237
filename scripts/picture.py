#!/usr/bin/env python3
"""Draw docs/top.svg: `modelfs top` in tmux, while real models are fetched, held and built.

Run as root, in a mount namespace whose /mnt it may cover:

    unshare --mount .venv/bin/python scripts/picture.py
"""

import io
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

CHECKOUT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(CHECKOUT))

from tests.support.mount import Mount  # noqa: E402
from tests.support.tmux import pane  # noqa: E402

SIZE = (88, 26)
MODELFS = (sys.executable, "-m", "modelfs")
IDLE = ("timm/resnet18.a1_in1k", "microsoft/resnet-50", "facebook/dinov2-small")
PINNED = "sentence-transformers/all-MiniLM-L6-v2"
OPEN = "openai/whisper-tiny"
BUILT = "google-t5/t5-small"
FETCHED = ("distilbert/distilgpt2", "google/flan-t5-small")


def capture(fs: Mount) -> str:
    for repo in (*IDLE, OPEN, BUILT):
        fs.cli("prefetch", repo)
    fs.cli("pin", PINNED)
    engine = fs.cli("engine", "add", "ctranslate2", BUILT).stdout.strip()
    fs.config = 'bandwidth = "30MB/s"'
    fs.restart()
    env = fs.environment() | {"MODELFS_MOUNT": str(fs.path)}
    with ExitStack() as stack:
        stack.enter_context((fs.model(OPEN) / "model.safetensors").open("rb"))
        top = stack.enter_context(pane(env, *MODELFS, "top", size=SIZE))
        top.expect("EVICTED NEXT")
        for words in (*(("prefetch", repo) for repo in FETCHED), ("engine", "build", engine)):
            job = stack.enter_context(subprocess.Popen([*MODELFS, *words], env=env))
            stack.callback(job.terminate)
        top.expect(r"ctranslate2 of .* [3-9] s", r"[1-9]\d% .*B/s", seconds=120)
        time.sleep(0.2)
        return top.screen(colours=True)


def draw(screen: str) -> str:
    console = Console(record=True, width=SIZE[0], file=io.StringIO())
    console.print(Text.from_ansi(screen.removesuffix("\n")), no_wrap=True)
    svg = console.export_svg(title="modelfs top", theme=MONOKAI, unique_id="top")
    svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)
    return re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL)  # they would be downloaded


def main() -> None:
    if os.readlink("/proc/self/ns/mnt") == os.readlink(f"/proc/{os.getppid()}/ns/mnt"):
        sys.exit(__doc__)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/mnt"], check=True)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        fs = Mount(Path(folder), None, limit="2GB")
        fs.path = Path("/mnt/modelfs")
        with fs:
            (CHECKOUT / "docs/top.svg").write_text(draw(capture(fs)))


if __name__ == "__main__":
    main()
