"""`ladle.torch.DataLoader` makes the calls that torch's makes, alone and under trainers."""

import collections
import typing
from itertools import islice

import pytest
import torch
from support.effort import THOROUGH
from torch.utils import data

import ladle
from ladle.torch import DataLoader

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:os.fork", "ignore:.*use of fork"
)
KINDS = DataLoader, data.DataLoader
WORKERS = {
    "inline": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


class Journal:
    """Collects calls from all processes, in order for each."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def __call__(self, call):
        info = data.get_worker_info()
        with self.path.open("a") as file:
            file.write(f"{'main' if info is None else info.id}:{call}\n")

    def read(self):
        calls = collections.defaultdict(list)
        for line in self.path.read_text().splitlines():
            calls[line.split(":")[0]].append(line)
        return dict(calls)


class Logged:
    def __init__(self, log, name, items):
        self.log, self.name, self.items = log, name, items

    def note(self, call):
        self.log(f"{self.name}.{call}")

    def __bool__(self):
        self.note("bool")
        return True


class Sized(Logged):
    def __len__(self):
        self.note("len")
        return len(self.items)


class Table(Sized):
    def __getitem__(self, key):
        self.note(f"getitem {key}")
        return self.items[key]


class Bulk(Table):
    def __getitems__(self, keys):
        self.note(f"getitems {keys}")
        return [self.items[keys.pop()] for _ in range(len(keys))]


class NextOnly(Logged):
    def __next__(self):
        self.note("next")
        return next(self.items)


class Cursor(NextOnly):
    def __iter__(self):
        self.note("iter")
        return self


class Order(Sized):
    cursor = Cursor

    def __iter__(self):
        self.note("iter")
        return self.cursor(self.log, f"{self.name}'s iterator", iter(self.items))

    def set_epoch(self, epoch):
        self.note(f"set_epoch {epoch}")


class Restarting(Sized):
    """It is its own iterator, and each `iter` starts it again."""

    def __iter__(self):
        self.note("iter")
        self.left = iter(self.items)
        return self

    def __next__(self):
        self.note("next")
        return next(self.left)


class Lines(Order, data.IterableDataset):
    pass


class BareLines(Lines):
    cursor = NextOnly


class RestartingLines(Restarting, data.IterableDataset):
    pass


def arguments(name, log):
    rows, keys, batches = range(7), [3, 1, 4, 0, 5, 2, 6], [[3, 1], [4], [0, 5, 2]]
    table = Table(log, "dataset", rows)

    def collate(samples):
        log(f"collate {samples}")
        return samples

    shared = {"collate_fn": collate, "worker_init_fn": lambda number: log(f"init {number}")}
    return (
        shared
        | {"dataset": table}
        | {
            "plain": {"batch_size": 3},
            "shuffle": {"batch_size": 3, "shuffle": True},
            "getitems": {"dataset": Bulk(log, "dataset", rows), "batch_size": 3},
            "sampler": {"batch_size": 3, "sampler": Order(log, "sampler", keys)},
            "even": {"batch_size": 3, "sampler": Order(log, "sampler", keys[:6])},
            "drop_last": {"batch_size": 3, "sampler": Order(log, "s", keys), "drop_last": True},
            "unbatched": {"batch_size": None, "sampler": Restarting(log, "sampler", keys)},
            "batch sampler": {"batch_sampler": Order(log, "batches", batches)},
            "restarting batches": {"batch_sampler": Restarting(log, "batches", batches)},
            "iterable": {"dataset": Lines(log, "dataset", rows), "batch_size": 3},
            "next only": {"dataset": BareLines(log, "d", rows), "batch_size": 3, "drop_last": True},
            "restarting": {"dataset": RestartingLines(log, "d", rows[:6]), "batch_size": 3},
            "iterable, unbatched": {"dataset": Lines(log, "dataset", rows), "batch_size": None},
        }[name]
    )


NAMES = ["plain", "shuffle", "getitems", "sampler", "even", "drop_last", "unbatched"]
NAMES += ["batch sampler", "restarting batches", "iterable", "next only", "restarting"]
NAMES += ["iterable, unbatched"]
ALSO = dict.fromkeys(["shuffle", "restarting batches", "next only"], "workers")
ALSO |= dict.fromkeys(["sampler", "batch sampler", "restarting"], "persistent")
CASES = [
    (name, workers)
    for name in NAMES
    for workers in WORKERS
    if THOROUGH or workers in ("inline", ALSO.get(name))
]


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize(("name", "workers"), CASES)
def test_the_same_calls_as_torch(name, workers, tmp_path):
    def run(kind):
        log = Journal(tmp_path / kind.__module__)
        torch.manual_seed(0)
        loader = kind(**arguments(name, log), **WORKERS[workers])
        seen = [len(loader), list(loader), list(iter(loader))]
        for batch in loader:
            log(f"got {batch} of {len(loader)}")
        if workers == "inline":  # How far a worker gets before a break is a matter of timing.
            iter(loader)
            seen += islice(loader, 1)
        return seen, log.read()

    assert run(DataLoader) == run(data.DataLoader)


def test_a_sampler_that_is_its_own_iterator_is_started_once():
    sampler = Restarting(lambda call: None, "sampler", range(5))
    assert list(DataLoader(range(5), 2, sampler=sampler, collate_fn=list)) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("count", [4, 7, 14, 17])
@pytest.mark.parametrize("own", [False, True])
def test_a_random_sampler_of_any_length(count, own):
    def run(kind):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if own else None
        sampler = data.RandomSampler(range(7), num_samples=count, generator=generator)
        loader = kind(range(7), 3, sampler=sampler, collate_fn=list)
        return list(loader), list(loader), torch.rand(())

    assert run(DataLoader) == run(data.DataLoader)


class Repeated:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


@pytest.mark.parametrize("kind", KINDS)
def test_what_programs_do_with_the_class(kind):
    assert typing.get_args(kind[int]) == (int,)

    class Endless(kind[list]):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            object.__setattr__(self, "batch_sampler", Repeated(self.batch_sampler))

        def to(self, device):
            return self

    endless = Endless(range(3), 2, collate_fn=list).to("cpu")
    assert list(islice(endless, 3)) == [[0, 1], [2], [0, 1]]
    loader = kind(range(9), 2, collate_fn=list)
    loader.batch_sampler.sampler, loader.batch_sampler.batch_size = [8, 7, 6, 5], 3
    loop = iter(loader)
    assert len(loop) == len(loader) == 2 and iter(loop) is loop
    assert list(loop) == [[8, 7, 6], [5]]
    loop = iter(kind(range(9), num_workers=1))
    next(loop)
    workers = set(torch.multiprocessing.active_children())
    loop._shutdown_workers()
    assert len(workers - set(torch.multiprocessing.active_children())) == 1


def trainer_and_model(folder, **options):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(torch.as_tensor(batch).tolist())
            return self.weight * 1

        def predict_step(self, batch):
            return self.training_step(batch).item()

        validation_step = test_step = predict_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(default_root_dir=folder, accelerator="cpu", **quiet, **options)
    return trainer, Model()


trainers_advice = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


@trainers_advice
@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize(
    ("name", "workers"),
    [
        ("sampler", "inline"),
        ("shuffle", "inline"),
        ("restarting", "inline"),
        ("even", "persistent"),
    ],
)
def test_lightning_makes_the_same_calls(name, workers, tmp_path):
    def run(kind):
        log = Journal(tmp_path / kind.__module__)
        torch.manual_seed(0)
        trainer, model = trainer_and_model(
            tmp_path, max_epochs=2, enable_checkpointing=False, num_sanity_val_steps=0
        )
        train, held_out = (kind(**arguments(name, log), **WORKERS[workers]) for _ in range(2))
        trainer.fit(model, train, held_out)
        trainer.validate(model, held_out, verbose=False)
        trainer.test(model, held_out, verbose=False)
        trainer.predict(model, held_out)
        calls = log.read()
        # The workers of two loaders share their numbers, and write at the same time.
        return model.seen, calls.pop("main"), {key: sorted(calls[key]) for key in calls}

    assert run(DataLoader) == run(data.DataLoader)


class NoLength(data.Dataset):
    def __len__(self):
        raise NotImplementedError

    def __getitem__(self, key):
        return key


@trainers_advice
@pytest.mark.filterwarnings("ignore:A DataPipe is left")
@pytest.mark.parametrize("name", ["out of order", "no length", "pipe"])
def test_lightning_saves_at_every_step_and_resumes(name, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def loader():
        if name == "pipe":
            return DataLoader(data.datapipes.iter.IterableWrapper(range(8)), 2)
        if name == "no length":
            return DataLoader(NoLength(), 2, sampler=range(8))
        return DataLoader(range(8), 2, num_workers=2, in_order=False)

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer, first = trainer_and_model(tmp_path, max_epochs=1, callbacks=[saver])
    trainer.fit(first, loader())
    trainer, second = trainer_and_model(tmp_path, max_epochs=1, enable_checkpointing=False)
    trainer.fit(second, loader(), ckpt_path=tmp_path / "step=2.ckpt")
    assert sorted(first.seen) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert sorted(second.seen) == sorted(first.seen[:2] if name == "pipe" else first.seen[2:])


def test_transformers_accelerate_says_what_prepare_drops():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    with pytest.warns(UserWarning, match="cannot keep echo=Echo.* and to=device"):
        accelerator.prepare(DataLoader(range(99), 2, echo=ladle.Echo(2, buffer=44), to="cpu"))
    plain = DataLoader(range(4), 2)
    assert [batch.tolist() for batch in accelerator.prepare(plain)] == [[0, 1], [2, 3]]
    with pytest.warns(UserWarning, match="has replaced this loader"):
        plain.state_dict()
