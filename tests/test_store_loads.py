"""A load from a store gets one checkpoint or an error, whatever else happens meanwhile."""

import time
from contextlib import contextmanager

import pytest

from tests.support.readers import python, shards
from tests.support.stores import folder

FIRST, SECOND, THIRD = NAMES = list(shards(3, 1))
JOB = """
import errno, os, sys
from concurrent.futures import ThreadPoolExecutor
def read(name):
    with open(os.path.join(sys.argv[1], name)) as file:
        return file.read().split()[0]
for line in sys.stdin:
    with ThreadPoolExecutor() as threads:
        try:
            print(threads.submit(read, line.strip()).result(), flush=True)
        except OSError as error:
            print(errno.errorcode[error.errno], flush=True)
"""

TRANSFORMERS = """
import sys, torch
from transformers import AutoModel, BertConfig, BertModel
sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
saved = BertModel(BertConfig(vocab_size=500, **sizes))
saved.save_pretrained(sys.argv[1], max_shard_size="50KB")
print("saved", flush=True)
loaded = AutoModel.from_pretrained(input()).state_dict()
print(all(torch.equal(tensor, loaded[name]) for name, tensor in saved.state_dict().items()))
"""


class Run:
    """A checkpoint that was saved at step 1, and is cached but for its third shard."""

    def __init__(self, mount, bucket, ttl="0.2s"):
        self.bucket = bucket
        self.save(1)
        self.fs = mount(config=bucket.config(ttl=ttl), kept=True)
        self.top = folder(self.fs, bucket) / "run"
        self.fs.cli("prefetch", self.top, "--exclude", THIRD)

    def save(self, step):
        for name in NAMES:
            self.bucket.put(f"run/{name}", f"{step} {name}".encode())

    @contextmanager
    def job(self):
        """Gives the step of a shard, which it reads in a new thread and closes."""

        def step_of(name):
            print(name, file=child.stdin, flush=True)
            return child.stdout.readline().strip()

        with python(JOB, self.top) as child:
            yield step_of
            child.communicate()


@pytest.mark.parametrize("failing", ["job", "prefetch"])
def test_anothers_failure_does_not_move_a_load(mount, ais_bucket, failing):
    run = Run(mount, ais_bucket)
    with run.job() as slow, run.job() as other:
        assert slow(FIRST) == "1"
        run.save(2)
        if failing == "job":
            assert [other(FIRST), other(THIRD)] == ["1", "EIO"]
        else:
            assert "being loaded" in run.fs.cli("prefetch", run.top, check=False).stderr
        time.sleep(1.1)
        assert slow(SECOND) == "1"
    with run.job() as later:
        assert list(map(later, NAMES)) == ["2", "2", "2"]


@pytest.mark.parametrize("event", ["restart", "reload"])
def test_a_load_outlasts_the_daemon_and_its_settings(mount, ais_bucket, event):
    run = Run(mount, ais_bucket)
    with run.job() as slow, run.job() as other:
        assert slow(FIRST) == "1"
        run.save(2)
        time.sleep(1.1)
        if event == "restart":
            run.fs.replace()
        else:
            run.fs.reload(ais_bucket.config(ttl="0.3s"))
        assert [other(THIRD), slow(SECOND)] == ["EIO", "1"]
        run.fs.cli("refresh", run.top)
        assert list(map(slow, NAMES)) == ["2", "2", "2"]


def test_a_name_that_the_kernel_remembers_begins_no_mixed_load(mount, ais_bucket):
    run = Run(mount, ais_bucket, ttl="0.1s")
    (run.top / FIRST).stat()
    run.save(2)
    time.sleep(0.2)
    (run.top / SECOND).stat()
    assert [(run.top / name).read_text()[0] for name in NAMES] == ["2", "2", "2"]


@pytest.mark.deadline(300)
def test_transformers_loads_a_sharded_checkpoint(mount, s3_bucket, tmp_path):
    fs = mount(config=s3_bucket.config())
    with python(TRANSFORMERS, tmp_path) as child:
        assert child.stdout.readline() == "saved\n"
        assert len(list(tmp_path.glob("*.safetensors"))) > 2
        for file in tmp_path.iterdir():
            s3_bucket.put(f"run/{file.name}", file.read_bytes())
        path = fs.cli("path", f"{s3_bucket.url}/run").stdout
        assert child.communicate(path)[0] == "True\n"
