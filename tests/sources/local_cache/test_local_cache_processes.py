"""The local cache between real processes, which race, stall, are killed and run out of disk."""

import signal
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import TESTS, run, script, until
from support.cached_ranges import DATA, cached, check, entries
from support.range_server import range_server

# Children are forked from a fresh interpreter, which is quick, and has no threads of the tests.
START = f"""
import os, random, signal, sys, time, warnings
sys.path.insert(0, {str(TESTS)!r})
import fsspec
from support.cached_ranges import *
warnings.simplefilter("error", UserWarning)
fsspec.filesystem("memory").pipe("/a", DATA)
"""


def program(code):
    return START + textwrap.dedent(code)


@pytest.fixture
def web():
    with range_server() as server:
        server.files["/a"], server.a = DATA, f"{server.url}/a"
        yield server


def test_processes_and_their_threads_fetch_each_block_once(web, tmp_path):
    code = """
        import aiohttp
        from concurrent.futures import ThreadPoolExecutor

        def rank():
            file = cached(sys.argv[1], "cache")
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(lambda _: check(file, range(40)), range(3)))

        print([status_of(pid) for pid in [forked(rank) for _ in range(4)]])
    """
    assert run(tmp_path, program(code), web.a) == "[0, 0, 0, 0]"
    assert len(web.ranges) == 40


def test_racing_writers_keep_to_the_budget_at_every_moment(tmp_path):
    code = """
        budget = budget_for(6)
        file = cached("memory://a", "cache", budget)

        def write(seed):
            while True:
                check(file, random.Random(seed := seed + 10).sample(range(64), 20))

        writers, sizes = [forked(write, seed) for seed in range(4)], []
        try:
            while sum(size > budget / 2 for size in sizes) < 150:
                # Stopped, so that a listing shows one moment.
                for pid in writers:
                    os.kill(pid, signal.SIGSTOP)
                    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
                sizes.append(disk_use("cache"))
                if len(sizes) % 10 == 0:
                    os.kill(writers[0], signal.SIGKILL)
                    status_of(writers.pop(0))
                    writers.append(forked(write, len(sizes)))
                for pid in writers:
                    os.kill(pid, signal.SIGCONT)
                time.sleep(0.002)
        finally:
            for pid in writers:
                os.kill(pid, signal.SIGKILL)
        print(max(sizes) <= budget)
    """
    assert run(tmp_path, program(code)) == "True"


def test_a_kill_at_any_line_tears_nothing_and_leaks_no_room(tmp_path):
    code = """
        import itertools
        budget = budget_for(3)
        file = cached("memory://a", "cache", budget)

        def die_at(count):
            seen = set()

            def trace(frame, event, _):
                if not os.path.dirname(frame.f_code.co_filename).endswith("local_cache"):
                    return None
                seen.add((frame.f_code.co_filename, frame.f_lineno, event == "return"))
                if len(seen) == count:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace

            sys.settrace(trace)
            check(file, [10])

        check(file, range(3))
        for count in itertools.count(1):
            status = status_of(forked(die_at, count))
            assert status in (0, -signal.SIGKILL) and disk_use("cache") <= budget
            check(file, [10] * (count % 2))
            check(cached("memory://a", "cache", budget), range(3))
            sizes = [path.stat().st_size for path in entries("cache")]
            assert sizes == [52 + BLOCK] * 3, (count, sizes)
            if status == 0:
                break
        print(count)
    """
    assert int(run(tmp_path, program(code))) > 100


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_waiter_takes_over_from_a_process_that_ends(web, tmp_path, stop):
    web.stall_first()
    command = script(tmp_path, program("check(cached(sys.argv[1], 'cache'), [7])"))
    file = cached(web.a, tmp_path / "cache")
    holder = subprocess.Popen([*command, web.a], cwd=tmp_path, stderr=subprocess.DEVNULL)
    with holder, ThreadPoolExecutor(1) as pool:
        until(lambda: web.ranges)
        waiter = pool.submit(check, file, [7])
        until(waiter.running)
        holder.send_signal(stop)
        waiter.result()
    check(file, [7])
    assert len(web.ranges) == 2 and len(entries(tmp_path / "cache")) == 1


def test_ctrl_c_ends_a_wait_and_stopped_processes_hold_nobody_up(tmp_path):
    code = """
        from ladle.sources.local_cache import ranges, usage
        file = cached("memory://a", "cache")

        def stopped(work):
            pid = forked(work, lambda: os.kill(os.getpid(), signal.SIGSTOP))
            os.waitpid(pid, os.WUNTRACED)
            return pid

        def hold_the_counts(stop):
            with usage.locked_usage("cache/ladle-blocks-1"):
                stop()

        check(file, [2])
        holders = [stopped(lambda stop: file.cache.read(file, 0, BLOCK, stop))]
        try:
            ranges.PATIENCE = usage.PATIENCE = 1000
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                check(file, [0])
            except KeyboardInterrupt:
                print("interrupted")
            ranges.PATIENCE = usage.PATIENCE = 0.05
            check(file, [0])
            holders.append(stopped(hold_the_counts))
            with warnings.catch_warnings(record=True, action="always") as caught:
                check(file, range(5))
            print(*(warning.message for warning in caught), sep="\\n")
        finally:
            for pid in holders:
                os.kill(pid, signal.SIGKILL)
    """
    interrupted, warning = run(tmp_path, program(code)).splitlines()
    assert interrupted == "interrupted" and "a process has held its lock" in warning


def test_a_full_or_read_only_disk_warns_once_and_serves_what_it_holds(web, tmp_path):
    code = """
        import resource, tempfile

        def fill():
            resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK // 2, BLOCK // 2))

        def protect():
            for path in [Path(folder), *Path(folder).rglob("*")]:
                path.chmod(0o555)
            if os.getuid() == 0:
                os.setuid(65534)

        def read(harm):
            check(file, [0])
            harm()
            with warnings.catch_warnings(record=True, action="always", category=UserWarning) as got:
                check(file, [0, 1, 2, 0, 1])
            print(*(one.message for one in got if one.category is UserWarning), flush=True)

        with tempfile.TemporaryDirectory() as folder:
            file = cached(sys.argv[1], folder)
            check(file, [0])
            for harm in (fill, protect):
                assert status_of(forked(read, harm)) == 0
    """
    full, protected = run(tmp_path, program(code), web.a).splitlines()
    assert "File too large" in full and "Permission denied" in protected
    assert full.count("cannot write") == protected.count("cannot write") == 1
    assert len(web.ranges) == 1 + 2 * 3
