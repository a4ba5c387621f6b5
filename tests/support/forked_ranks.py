"""Ranks that are forked from one process, so that the frameworks are imported only once."""

import gc
import multiprocessing
import signal
import traceback
from multiprocessing.connection import wait

from support import TESTS, run


def run_case(folder, name, **environment):
    """Run a program of `integration/rank_programs` in a fresh interpreter."""
    program = f"""
        import runpy, sys
        sys.path.insert(0, {str(TESTS)!r})
        runpy.run_path(sys.argv[1], run_name="__main__")
    """
    path = TESTS / "integration" / "rank_programs" / f"{name}.py"
    assert run(folder, program, path, **environment).endswith("passed")


def _rank(check, rank, pipe):
    try:
        check(rank)
        pipe.send(None)
    except BaseException:
        pipe.send(traceback.format_exc())
    # The others may still need this process, so it stays until all have reported.
    signal.pause()


def on_forked_ranks(ranks, check):
    """Run `check(rank)` on each rank, and raise the first failure. Fork before any computation."""
    context, waiting, processes = multiprocessing.get_context("fork"), {}, []
    gc.freeze()
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            processes.append(context.Process(target=_rank, args=(check, rank, theirs)))
            processes[-1].start()
            theirs.close()
            waiting[ours] = rank
        while waiting:
            # The limit ends ranks whose collectives do not pair up.
            ready = wait(list(waiting), 240)
            assert ready, f"Ranks {list(waiting.values())} hang."
            for pipe in ready:
                rank, failure = waiting.pop(pipe), pipe.recv()
                assert failure is None, f"Rank {rank}: {failure}"
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
