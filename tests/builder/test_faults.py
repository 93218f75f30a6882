"""Builds that are killed, run out of disk, or race each other. All in real processes."""

import os
import signal

import psutil
import pytest

from gpucache.builder.workers.interrupts import uninterrupted
from gpucache.store.manifest import read_manifest
from tests.support.data import build, contents, visualglm_rows, write_jsonl
from tests.support.faults import damage_and_rebuild, finish, kill_and_resume, kill_rebuilds, start_build

# Row 60 stops its worker in its tracks while the file `gate` exists.
GATED = """
import os, time, gpucache.builder.workers.worker as worker
call = worker.Worker.build
def gated(self, chunk):
    while chunk.first_row == 56 and os.path.exists({gate!r}):
        open({gate!r} + ".reached", "w").write(str(os.getpid()))
        time.sleep(0.05)
    return call(self, chunk)
worker.Worker.build = gated
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = visualglm_rows(folder, 100)
    return write_jsonl(folder / "train.jsonl", [*rows, {**rows[0], "img": "missing.jpg"}, *rows[:20]])


def start_gated(data, out, *more):
    """A build that is stuck half way, and the ID of its stuck worker."""
    gate = out.parent / "gate"
    gate.touch()
    process = start_build(data, out, *more, prelude=GATED.format(gate=str(gate)))
    reached = out.parent / "gate.reached"
    while not (worker := reached.exists() and reached.read_text()):
        assert process.poll() is None, process.communicate()
    return process, int(worker)


def test_a_build_killed_at_any_moment_resumes_to_the_same_samples(data, tmp_path):
    assert kill_and_resume(data, tmp_path, kills=5, seed=1) >= 1


def test_a_rebuild_killed_at_any_moment_leaves_a_whole_cache_and_resumes(data, tmp_path):
    assert kill_rebuilds(data, tmp_path, kills=4, seed=1) >= 1


def test_an_overwrite_cures_any_damage_and_a_cache_that_shares_it_is_never_misread(tmp_path):
    outcomes = damage_and_rebuild(tmp_path, visualglm_rows(tmp_path, 20), trials=40, seed=0)
    assert outcomes["error"] >= 1


@pytest.mark.parametrize(("victim", "status", "sign"), [("worker", 1, "memory"), ("ctrl-c", 130, "resumes")])
def test_a_dead_worker_or_ctrl_c_gives_a_message_and_finished_work_is_kept(
    data, tmp_path, victim, status, sign
):
    process, worker = start_gated(data, tmp_path / "cache")
    os.kill(*((worker, signal.SIGKILL) if victim == "worker" else (process.pid, signal.SIGINT)))
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == status
    assert sign in errors
    assert "Traceback" not in errors
    finished = {path.name for path in (tmp_path / "cache").glob("part-0-*")}
    finish(start_build(data, tmp_path / "cache"))
    assert finished & {file.name for file in read_manifest(tmp_path / "cache").parts}
    assert contents(tmp_path / "cache") == contents(build(tmp_path, data, out="clean"))


def test_ctrl_c_waits_until_the_pools_locks_are_free():
    steps = []

    def hold_a_lock():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
            steps.append("released")

    before = signal.signal(signal.SIGINT, lambda *_: steps.append("interrupted"))
    try:
        hold_a_lock()
    finally:
        signal.signal(signal.SIGINT, before)
    assert steps == ["released", "interrupted"]


@pytest.mark.parametrize("most_bytes", [5_000, 20_000])
def test_a_full_disk_gives_a_message_and_the_same_command_resumes(data, tmp_path, most_bytes):
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({most_bytes}, {most_bytes}))"
    process = start_build(data, tmp_path / "cache", prelude=limit)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "disk is full" in errors
    assert "Traceback" not in errors
    finish(start_build(data, tmp_path / "cache"))
    assert contents(tmp_path / "cache") == contents(build(tmp_path, data, out="clean"))


def test_of_several_builders_one_builds_and_the_rest_wait(data, tmp_path):
    first, _ = start_gated(data, tmp_path / "cache", "--overwrite")
    others = [start_build(data, tmp_path / "cache", "--overwrite") for _ in range(2)]
    assert all("waiting" in other.stderr.readline() for other in others)
    (tmp_path / "gate").unlink()
    assert "Built" in finish(first)
    assert all("up to date" in finish(other) for other in others)


def test_a_waiting_builder_takes_over_from_a_dead_one_whose_workers_end(data, tmp_path):
    first, worker = start_gated(data, tmp_path / "cache")
    orphan, second = psutil.Process(worker), start_build(data, tmp_path / "cache")
    assert "waiting" in second.stderr.readline()
    first.kill()
    first.communicate(timeout=60)  # returns once the workers have closed its pipes too
    assert "Built" in finish(second)
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE
    assert len(contents(tmp_path / "cache")) == 120
