"""Batches of few shapes for JAX, and their place on the devices."""

import runpy

import numpy as np
import pytest
from support import ROOT, assert_same, flat, run

import ladle

EXAMPLE = ROOT / "examples/with_jax.py"


@pytest.fixture(autouse=True)
def _jax():
    global jax
    import jax

    import ladle.jax  # noqa: F401


def real_ids(batches):
    return [batch.ids[np.asarray(batch.mask)].tolist() for batch in batches]


def test_the_last_batch_adds_no_shape():
    batches = list(ladle.jax.batches(ladle.Loader(np.arange(10), 4)))
    assert [(len(batch.data), batch.mask.sum()) for batch in batches] == [(4, 4), (4, 4), (4, 2)]
    assert batches[-1].data.tolist() == batches[-1].ids.tolist() == [8, 9, 8, 8]
    assert batches[-1].loss_weights.tolist() == [0.5, 0.5, 0, 0] and batches[-1].weight == 1


@pytest.mark.parametrize(
    ("sizes", "shapes"), [(None, [1, 2, 3, 6, 12, 24, 48]), ([20, 5], [5, 20, 40])]
)
def test_shapes_are_few(sizes, shapes):
    loader, batches = ladle.Loader(np.arange(792), 12), []
    for size, batch in enumerate(ladle.jax.batches(loader, sizes=sizes), 1):
        loader.batch_size = size
        batches.append(batch)
    assert sorted({len(batch.data) for batch in batches}) == shapes
    assert list(map(len, real_ids(batches))) == [12, *range(1, 40)]
    assert flat(real_ids(batches)) == list(range(792))


def test_token_budgets_go_by_the_rows():
    texts = [[1] * length for length in [2] * 7 + [5] * 3]
    order = ladle.Buckets(list(map(len, texts)))
    loader = ladle.Loader(texts, ladle.Tokens(15), order=order, collate=ladle.Pad(multiple_of=8))
    with pytest.warns(UserWarning, match="multiple_of raises to 8"):
        assert sorted(batch.data.shape for batch in ladle.jax.batches(loader)) == [(4, 8), (8, 8)]


def test_padding_keeps_every_fact_of_the_real_rows():
    def loader():
        ledger = ladle.Ledger(10)
        ledger.record(np.arange(10), np.arange(10))
        source = {"x": np.arange(10.0), "name": list("abcdefghij")}
        draws = {"own": ladle.Draws(2), "pool": ladle.Draws(5, shared=True)}
        return ladle.Loader(source, 5, order=ladle.Hardest(ledger), draws=draws)

    batch, plain = next(ladle.jax.batches(loader(), sizes=[8])), next(loader().batches())
    real = next(batch.microbatches(5))
    for name in ("data", "ids", "draws", "draw_ids", "mask", "loss_weights"):
        assert_same(getattr(real, name), getattr(plain, name))
    assert batch.draws["own"]["x"].shape == batch.draw_ids["own"].shape == (8, 2)
    assert not batch.loss_weights[5:].any() and batch.weight == pytest.approx(plain.weight)
    ledger = ladle.Ledger(10)
    ledger.record(batch, np.ones(8))
    assert ledger.times_seen.sum() == 5


def test_a_custom_collate_needs_a_cut():
    loader = ladle.Loader(np.arange(3), 4, collate=np.stack, draws=ladle.Draws(2), to="jax")
    with pytest.raises(TypeError, match="cut="):
        ladle.jax.batches(loader)
    batch = next(ladle.jax.batches(loader, cut=lambda data, rows: np.asarray(data)[rows]))
    assert isinstance(batch.data, jax.Array) and batch.data.tolist() == [0, 1, 2, 0]
    assert batch.draws.tolist() == batch.draw_ids.ravel().tolist()


def test_refusals():
    loader = ladle.Loader(np.array([2**40]), 1)
    with pytest.raises(TypeError, match=r"ladle\.Loader"):
        ladle.jax.batches(loader.batches())
    with pytest.raises(TypeError, match="NamedSharding"):
        ladle.jax.batches(loader, "data")
    with pytest.raises(ValueError, match="Give a list"):
        ladle.jax.batches(loader, sizes=8)
    with pytest.raises(ladle.LadleError, match="jax_enable_x64"):
        next(ladle.jax.batches(loader, jax.devices()[0]))


def test_on_four_devices(tmp_path):
    code = """
        import json
        import jax, numpy as np, pytest
        from jax.sharding import NamedSharding, PartitionSpec as P
        import ladle, ladle.jax

        mesh = jax.make_mesh((2, 2), ("data", "model"))
        rows, traces = NamedSharding(mesh, P(("data", "model"))), []

        @jax.jit
        def model(ids, mask):
            traces.append(len(ids))
            return jax.numpy.where(mask, ids, -1)

        def train(state=None, stop=None):
            loader, seen = ladle.Loader(np.arange(50), 6, shuffle=True), []
            if state:
                loader.load_state_dict(json.loads(state))
            while loader.epoch < 2:
                for batch in ladle.jax.batches(loader, rows):
                    ids = model(batch.data, batch.mask)
                    assert 4 * len(ids.addressable_data(3)) == len(ids)
                    seen.append([one for one in ids.tolist() if one >= 0])
                    loader.batch_size = 7 + batch.step
                    if batch.step == stop:
                        return seen, json.dumps(loader.state_dict())
            return seen

        whole = train()
        assert np.sort(np.concatenate(whole).reshape(2, 50)).tolist() == [list(range(50))] * 2
        assert list(map(len, whole)) == [6, 7, 8, 9, 10, 10, 12, 13, 14, 11]
        for stop in range(len(whole)):
            before, state = train(stop=stop)
            assert before + train(state) == whole
        assert traces == [8, 16]

        x = np.arange(20, dtype="float32").reshape(5, 4)
        draws = {"own": ladle.Draws(2), "pool": ladle.Draws(6, shared=True)}
        loader = ladle.Loader((x, x[:, 0]), 5, draws=draws)
        batch = next(ladle.jax.batches(loader, NamedSharding(mesh, P("data", "model"))))
        placed = [*batch.data, batch.loss_weights, batch.draws["own"][0], batch.draws["pool"][0]]
        parts = [array.addressable_data(0).shape for array in placed]
        assert parts == [(3, 2), (3,), (3,), (3, 1, 4), (6, 4)], parts
        with pytest.raises(ValueError, match="multiples of 4"):
            ladle.jax.batches(loader, rows, sizes=[6])

        def loss(params, micro):
            return (params - micro.data[1]) ** 2

        params = jax.device_put(np.float32(0), NamedSharding(mesh, P()))
        step = ladle.jax.accumulate(params, batch, loss, 4, reduction="none")
        assert float(step.gradients) == pytest.approx(-2 * x[:, 0].mean())
        assert len(step.losses) == len(batch)
        batch = next(ladle.jax.batches(ladle.Loader(x, 5), rows))
        odd = next(batch.microbatches(3, cut=lambda data, rows: np.asarray(data)[rows]))
        assert odd.mask.tolist() == [True] * 3 and odd.loss_weights.shape == (3,)
        print("done")
    """
    assert run(tmp_path, code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4") == "done"


def test_example(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "were compiled as [16, 32, 64, 128]" in capsys.readouterr().out


def test_a_look_costs_no_epoch():
    loader = ladle.Loader(range(10), 4, shuffle=True)
    wanted = [batch.ids.tolist() for batch in loader.copy().batches()]
    next(iter(loader))
    assert next(ladle.jax.batches(loader)).ids.tolist() == wanted[0]
    assert (loader.epoch, loader.total_steps(2)) == (0, 6)
    assert [batch.ids[batch.mask].tolist() for batch in ladle.jax.batches(loader)] == wanted
