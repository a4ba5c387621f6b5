"""Ctrl-C, wherever it lands."""

import signal
import subprocess
import sys
from itertools import count

import numpy as np
import pytest
from support import Calls, both_pools, flat, run, script, ship_by_value
from support.effort import THOROUGH

from ladle import Loader

ship_by_value(__name__)


@pytest.mark.parametrize("workers", ["ladle.Threads(1)", "1"])
def test_ctrl_c_as_a_wait_times_out_gives_one_traceback(tmp_path, workers):
    # A signal that another thread receives does not wake the training thread. So that thread
    # notices the signal only when its wait for the workers has timed out.
    program = f"""
        import os, signal, sys, threading, time, ladle
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def stuck(index):
            open("stuck", "w").close()
            time.sleep(1000)

        def interrupt(main=threading.get_ident()):
            waits = lambda: sys._current_frames()[main].f_code.co_qualname == "JobQueue.wait"
            while not (os.path.exists("stuck") and waits()):
                time.sleep(0.01)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        list(ladle.Loader(range(100), 4, prepare=stuck, workers={workers}))
    """
    done = subprocess.run(
        script(tmp_path, program), cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == -signal.SIGINT and done.stderr.count("Traceback") == 1, done.stderr


def interrupted(action, point):
    """Raise KeyboardInterrupt at the n-th place where Python looks for signals.

    It looks as a function begins and as a call into C returns. Return whether `action` got there.
    """
    points, raised = count(), []

    def profile(frame, event, argument):
        # Python does not look as it closes a generator, which the profiler also reports.
        resumed = event == "call" and frame.f_code.co_flags & 0x20
        if event in ("call", "c_return") and not resumed and next(points) == point:
            raised.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt as interrupt:
        assert interrupt.__context__ is None, raised
        return True
    finally:
        sys.setprofile(None)
    assert not raised, "The interrupt was lost."
    return False


@both_pools
def test_ctrl_c_anywhere_in_a_fetch_is_raised_alone_and_the_loader_goes_on(pool):
    source = Calls(12, lambda index: np.full(20_000, index))
    with Loader(source, 4, workers=pool(1)) as loader:
        list(loader)

        def fetch():
            loader.set_epoch(0)
            loader.peek()

        for point in count(0, 1 if THOROUGH else 7):
            if not interrupted(fetch, point):
                break
            loader.set_epoch(0)
            assert flat(batch[:, -1] for batch in loader) == list(range(12))
        assert point > 100


def test_ctrl_c_is_not_lost_as_a_batch_is_freed():
    with Loader(Calls(12, lambda index: np.full(20_000, index)), 4, workers=1) as loader:
        batches = list(loader)
        assert not batches[-1].flags.owndata
        interrupted(batches.clear, 0)


def test_ctrl_c_does_not_reach_a_worker_that_is_starting(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\nif 'LADLE_WORKER' in os.environ: os.kill(os.getpid(), signal.SIGINT)"
    )
    program = """
        import os, signal, warnings, ladle
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings.simplefilter("error")
        os.environ["PYTHONPATH"] = os.getcwd()
        blocked = lambda index: len(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        print(ladle.Loader(range(2), 2, prepare=blocked, workers=1).peek(), blocked(0))
    """
    assert run(tmp_path, program) == "[0 0] 0"
