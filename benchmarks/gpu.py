"""Time the way of a batch to a GPU: Ladle's transfer, and torch's `pin_memory` with `.to`.

Run it with `make test-gpu`, or as `python -m benchmarks.gpu`. Every contender gets the same
dataset and number of workers, and feeds the same step. The contenders take turns.
"""

import argparse
import statistics
import sys
from functools import partial
from time import perf_counter

import numpy as np
import torch

import ladle
import ladle.torch

WARM_UP = 8
# The shape and dtype of a sample, and the rows of a batch.
WORKLOADS = {
    "tokens": ((1024,), np.int64, 32),
    "uint8 images": ((3, 224, 224), np.uint8, 128),
    "float32 images": ((3, 224, 224), np.float32, 128),
}


class Samples:
    """Costs nothing to read, so that only the transport is timed."""

    def __init__(self, shape, dtype, length):
        self.sample, self.length = np.ones(shape, dtype), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample


def torch_loader(dataset, rows, workers, device, *, pin):
    loader = torch.utils.data.DataLoader(dataset, rows, num_workers=workers, pin_memory=pin)
    for batch in loader:
        yield batch.to(device, non_blocking=pin)


def torch_side_stream(dataset, rows, workers, device):
    """Torch at its best: pinned, and copied one batch ahead on a side stream, by hand."""
    side, waiting = torch.cuda.Stream(device), None
    for batch in torch.utils.data.DataLoader(dataset, rows, num_workers=workers, pin_memory=True):
        torch.cuda.current_stream(device).wait_stream(side)
        with torch.cuda.stream(side):
            ready, waiting = waiting, batch.to(device, non_blocking=True)
        waiting.record_stream(torch.cuda.current_stream(device))
        if ready is not None:
            yield ready
    torch.cuda.current_stream(device).wait_stream(side)
    yield waiting


def drop_in(dataset, rows, workers, device):
    yield from ladle.torch.DataLoader(dataset, rows, num_workers=workers, to=device)


def loader(dataset, rows, workers, device):
    with ladle.Loader(dataset, rows, workers=ladle.Processes(workers), to=device) as batches:
        yield from batches


def contenders(device):
    found = {"torch, pageable": partial(torch_loader, pin=False)}
    if device.type == "cuda":
        found["torch, pin_memory"] = partial(torch_loader, pin=True)
        found["torch, pin_memory and a side stream"] = torch_side_stream
    return found | {"ladle.torch.DataLoader": drop_in, "ladle.Loader": loader}


def seconds_a_step(batches, matrix):
    """Time steps that read their batch, multiply matrices, and wait for the result."""
    moments = []
    for batch in batches:
        (batch.sum() + (matrix @ matrix).sum()).item()
        moments.append(perf_counter())
    return (moments[-1] - moments[WARM_UP]) / (len(moments) - 1 - WARM_UP)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--steps", type=int, default=100, help="timed steps (default: 100)")
    parser.add_argument("--repeats", type=int, default=3, help="runs per contender (default: 3)")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--widths", nargs="+", type=int, default=[1, 6144], help="of the matrix in the step"
    )
    args = parser.parse_args()
    if min(args.steps, args.repeats, args.workers, *args.widths) < 1:
        parser.error("--steps, --repeats, --workers and --widths must be at least 1.")
    device, runs = args.device, contenders(args.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("Torch finds no CUDA device.")
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{machine}, torch {torch.__version__}, {args.workers} workers")
    print(f"Milliseconds a step, the median of {args.repeats} runs\n")
    print("| workload | matrix |", " | ".join(runs), "|\n|" + " --- |" * (len(runs) + 2))
    for workload in args.workloads:
        shape, dtype, rows = WORKLOADS[workload]
        dataset = Samples(shape, dtype, rows * (WARM_UP + 1 + args.steps))
        for width in args.widths:
            matrix, times = torch.rand(width, width, device=device), {name: [] for name in runs}
            for _ in range(args.repeats):
                for name, run in runs.items():
                    batches = run(dataset, rows, args.workers, device)
                    times[name].append(seconds_a_step(batches, matrix))
            medians = (f"{1000 * statistics.median(own):.2f}" for own in times.values())
            print(f"| {workload} | {width} |", " | ".join(medians), "|", flush=True)


if __name__ == "__main__":
    main()
