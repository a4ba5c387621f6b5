"""`ladle plan` says what real loaders do."""

import re
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import facts, ladle_command, refusal
from support.effort import examples

import ladle

QUARTERS = "plan --samples 560000 --batch-size 32 --replicas 8 --passes-per-epoch 1/4"


def test_a_quarter_of_a_pass_on_eight_replicas():
    assert facts(QUARTERS)["steps_per_epoch"] == 547
    assert "4 epochs make one pass" in ladle_command(QUARTERS).out
    four = facts(f"{QUARTERS} --epochs 4")
    assert (four["total_steps"], four["passes"], four["last_batch"]) == (2188, 1, 224)


def test_memory():
    plan = facts("plan --batch-size 16 --shape 256,256,3 --dtype float32 --micro-batch-size 6")
    assert (plan["batch_bytes"], plan["read_ahead_bytes"]) == (12 * 2**20, 256 * 2**20)
    assert (plan["micro_batches"], plan["micro_batch_bytes"]) == (3, 6 * 768 * 2**10)
    assert plan["steps_per_epoch"] is None
    large = facts("plan --global-batch-size 1001 --replicas 2 --shape 1024x1024 --dtype bfloat16")
    assert large["batch_bytes"] == 501 * 2**21
    assert large["read_ahead_bytes"] == pytest.approx(2 * large["batch_bytes"])


def test_the_echo_buffer_grows_to_what_the_batch_needs():
    line = "plan --samples 1e6 --echo 2 --shape 10 --dtype uint8 --batch-size"
    assert facts(f"{line} 32")["echo_buffer_bytes"] == 4096 * 10
    assert facts(f"{line} 5000")["echo_buffer_bytes"] == 10_000 * 10


@settings(max_examples=examples(80))
@given(
    samples=st.integers(1, 70),
    size=st.integers(1, 9),
    name=st.sampled_from(["batch_size", "global_batch_size"]),
    ranks=st.integers(1, 3),
    passes=st.sampled_from(["1", "1/4", "2/3", "3/2", "2"]),
    epochs=st.integers(1, 5),
    last=st.sampled_from(["keep", "drop", "pad"]),
    echo=st.sampled_from([None, None, 1.5]),
)
def test_it_agrees_with_loaders(samples, size, name, ranks, passes, epochs, last, echo):
    def run(last):
        """The masks of each epoch's batches, for each rank."""
        options = {name: size, "last": last, "epoch_length": ladle.Passes(Fraction(passes))}
        options["echo"] = echo and ladle.Echo(echo)
        shards = [ladle.Shard(rank, ranks) for rank in range(ranks)]
        loaders = [ladle.Loader(np.arange(samples), shard=shard, **options) for shard in shards]
        return [[[b.mask for b in one.batches()] for _ in range(epochs)] for one in loaders]

    def joined(masks):
        return np.concatenate([mask for rank in masks for epoch in rank for mask in epoch])

    line = f"plan --samples {samples} --{name.replace('_', '-')} {size} --replicas {ranks} "
    line += f"--passes-per-epoch {passes} --epochs {epochs} --last {last}"
    line += f" --echo {echo}" * bool(echo)
    try:
        masks = run(last)
    except ValueError as error:
        assert refusal(line, 1) == f"Error: {error}\n"
        return
    plan, real = facts(line), joined(masks)
    assert plan["steps_per_epoch"] == len(masks[0][0])
    assert plan["total_steps"] == sum(map(len, masks[0]))
    assert plan["last_batch"] == sum(rank[0][-1].sum() for rank in masks)
    assert plan["padded"] == (~real).sum()
    assert plan["dropped"] == (joined(run("keep")).sum() - real.sum() if last == "drop" else 0)


def test_the_working_adds_up():
    line = "plan --samples 1003 --global-batch-size 100 --replicas 8 --epochs 2 --last"
    for last, label, working in [
        ("pad", "Padded +282", "11 x 104 - 1,003 = 141 in each of 2 epochs"),
        ("drop", "Dropped +6", "1,003 - 10 x 100 = 3 in each of 2 epochs"),
        ("keep", "Last batch +3", "1,003 - 10 x 100, as 3 replicas x 1 row + 5 replicas x 0 rows"),
    ]:
        assert re.search(f"{label} +{re.escape(working)}\n", ladle_command(f"{line} {last}").out)
    uneven = ladle_command("plan --samples 10 --batch-size 3 --passes-per-epoch 1/3 --epochs 3")
    assert "3 / 3 in the first epoch, and 1 to 2 over the run" in uneven.out


def test_counting_costs_nothing_for_each_step_or_epoch():
    plan = facts("plan --samples 1e12 --global-batch-size 1000 --replicas 7 --epochs 1e9")
    assert plan["total_steps"] == 10**18
    line = "plan --samples 1e6 --batch-size 8 --passes-per-epoch 0.333333"
    assert facts(f"{line} --epochs 3")["total_steps"] == 3 * 41_667
    assert "simple fraction" in refusal(f"{line} --seconds-per-step 1ms --time-limit 900d", 1)


@pytest.mark.parametrize(
    ("step", "limit", "steps"),
    [("0.1", "0.3", 3), ("250ms", "1h30m", 21_600), ("7s", "01:00:00", 514), ("2min", "1", 0)],
)
def test_what_fits(step, limit, steps):
    line = "plan --samples 100 --batch-size 11 --passes-per-epoch 1/3"
    plan = facts(f"{line} --seconds-per-step {step} --time-limit {limit}")
    loader = ladle.Loader(range(100), 11, epoch_length=ladle.Passes(1 / 3))
    epochs = plan["epochs_that_fit"]
    assert plan["steps_that_fit"] == steps
    assert loader.total_steps(epochs) <= steps < loader.total_steps(epochs + 1)


def test_time():
    done = ladle_command(f"{QUARTERS} --epochs 100 --seconds-per-step 0.5 --time-limit 6h")
    assert re.search("Time +7 h 36 min +54,700 steps x 0.5 s", done.out)
    assert "1 h 36 min too little" in done.out


def test_from_files(tmp_path):
    for part in range(2):
        np.savez(tmp_path / f"{part}.npz", x=np.zeros((50, 6), np.float32), y=np.arange(50))
    plan = facts(f"plan '{tmp_path}/*.npz' --batch-size 8")
    assert (plan["samples"], plan["steps_per_epoch"], plan["batch_bytes"]) == (100, 13, 8 * 32)
    assert facts(f"plan {tmp_path} --batch-size 8 -o \"columns=['y']\"")["sample_bytes"] == 8
    assert facts(f"plan {tmp_path} --batch-size 8 --shape 5")["sample_bytes"] == 20
    np.save(tmp_path / "empty.npy", np.zeros((0, 3)))
    assert "no samples" in refusal(f"plan {tmp_path}/empty.npy --batch-size 8", 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--samples 9", "one of --batch-size"),
        ("--samples 9 --batch-size 2 --global-batch-size 2", "one of --batch-size"),
        ("--batch-size 2", "--samples or a PATH"),
        ("a.npy --samples 9 --batch-size 2", "not both"),
        ("--samples 9 --batch-size 2 --dtype uint8", "needs --shape"),
        ("--samples 9 --batch-size 2 --time-limit 1h", "needs --seconds-per-step"),
        ("--shape 9 --batch-size 2 --seconds-per-step 1", "needs --samples"),
        ("--samples 9 --batch-size 2 -o a=1", "reader"),
        *((f"--samples={n}", "whole number") for n in ["0", "-1", "1.5", "1,5", "1e99"]),
        *((f"--passes-per-epoch={n}", "above 0") for n in ["0", "1/0", "inf", "nan", "-1"]),
        *((f"--time-limit={n}", "a time") for n in ["0s", "1h30", "3weeks", "1:30", "''"]),
        *((f"--dtype={name}", "a type") for name in ["float", "str", "float33", "'f4,'"]),
        *((f"--shape={shape}", "axes") for shape in ["''", "3,,3", "3,-1", "3,0"]),
        ("--batchsize 2", "--batch-size"),
    ],
)
def test_bad_options(options, words):
    assert words in refusal(f"plan {options}", 2)
