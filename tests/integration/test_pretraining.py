"""The example that pretrains from raw text, under torchrun, killed and resumed on other ranks."""

import json
import runpy
from collections import Counter

from support import ROOT, flat, on_ranks, printed
from support.tokens import Logged

EXAMPLE, STEPS = ROOT / "examples" / "pretrain.py", 20

# Runs the example, and notes each step's rows and each text that is tokenised.
JOB = f"""
    import json, os, pathlib, runpy, signal, sys
    import torch, torch.distributed as dist
    import ladle.torch
    sys.path.append({str(ROOT / "tests")!r})
    from support.tokens import Logged

    dist.init_process_group("gloo")
    rank, ranks, accumulate = dist.get_rank(), dist.get_world_size(), ladle.torch.accumulate
    example = runpy.run_path({str(EXAMPLE)!r})

    def spy(model, batch, *arguments, **options):
        if batch.step == int(sys.argv[1]) and rank == ranks - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with open(f"steps-{{ranks}}-{{rank}}", "a") as file:
            print(json.dumps([batch.step, batch.data["input_ids"].tolist()]), file=file)
        return accumulate(model, batch, *arguments, **options)

    ladle.torch.accumulate = spy
    logged = Logged(pathlib.Path.cwd(), 0.02, shift=0)
    model = example["train"](pathlib.Path("run"), {STEPS}, logged)
    torch.save(model.state_dict(), f"weights-{{rank}}.pt")
    dist.barrier()
"""


def steps_of(folder, ranks):
    """Return the sorted rows of each step that all the ranks began."""
    logs = [(folder / f"steps-{ranks}-{rank}").read_text().split("\n") for rank in range(ranks)]
    logs = [dict(map(json.loads, lines[:-1])) for lines in logs]
    return {step: sorted(flat(log[step] for log in logs)) for step in logs[-1]}


def test_a_run_killed_at_three_ranks_gives_the_same_tokens_at_two(tmp_path, capsys):
    import torch

    killed = on_ranks(tmp_path, 3, JOB, 8)
    assert killed.returncode and "SIGKILL" in killed.stderr, killed.stderr
    tokenised, files = Logged(tmp_path).seen(), (tmp_path / "run").glob("*.jsonl")
    texts = [json.loads(line)["text"] for path in files for line in path.read_text().splitlines()]
    assert len(tokenised) > 1 and Counter(flat(tokenised)) == Counter(texts)
    printed(on_ranks(tmp_path, 2, JOB, -1))
    assert Logged(tmp_path).seen() == []

    example = runpy.run_path(str(EXAMPLE))
    single = example["train"](tmp_path / "single", STEPS).state_dict()
    unbroken = [
        sorted(own["input_ids"].tolist()) for own in example["make_loader"](tmp_path / "single")
    ]
    assert steps_of(tmp_path, 3) == dict(enumerate(unbroken[:8]))
    assert steps_of(tmp_path, 2) == dict(enumerate(unbroken[5:STEPS], 5))
    assert len(unbroken[0]) < len(unbroken[STEPS - 1])
    torch.testing.assert_close(torch.load(tmp_path / "weights-1.pt"), single, rtol=0, atol=1e-6)
    losses = [float(line.split()[3][:-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < 3.5 < losses[0]
