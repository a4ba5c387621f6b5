"""SciPy's sparse matrices as sources and in samples, and torch's tensors that are no arrays."""

import warnings

import numpy as np
import pytest
from support import every_worker

import ladle
from ladle import Loader

sparse = pytest.importorskip("scipy.sparse")

DENSE = np.arange(60, dtype=np.float32).reshape(12, 5) * (np.arange(60).reshape(12, 5) % 7 < 2)
FORMATS = ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"]


def assert_rows(loader, kind=sparse.csr_array, dense=DENSE):
    with loader:
        batches = list(loader.batches())
    assert batches
    for batch in batches:
        for part in (batch, *batch.microbatches(2)):
            rows, ids = part.data
            assert type(rows) is kind and rows.dtype == dense.dtype
            np.testing.assert_array_equal(rows.toarray(), dense[ids])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csr_matrix])
def test_every_format_gives_its_rows(form, kind):
    source = kind(DENSE).asformat(form), np.arange(12)
    assert_rows(Loader(source, 5, shuffle=True), kind)
    assert_rows(Loader(source, 5, shuffle=True, prepare=lambda row: (row[0] * 1, row[1])), kind)
    state = Loader((sparse.csr_array(DENSE), np.arange(12)), 5).state_dict()
    Loader(source, 5).load_state_dict(state)
    with pytest.raises(ladle.StateError):
        Loader((source[0] * 2, source[1]), 5).load_state_dict(state)


@every_worker
def test_padding_under_every_worker(workers):
    source = sparse.coo_array(DENSE), np.arange(12)
    assert_rows(Loader(source, 5, shuffle=True, last="pad", workers=workers))


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)])
def test_echo_cache_split_and_concat(workers):
    source = sparse.csr_array(DENSE), np.arange(12)
    assert_rows(Loader(source, 3, workers=workers, echo=ladle.Echo(2, buffer=16)))
    assert_rows(
        Loader(source, 3, workers=workers, cache=ladle.Cache("1MB"), epoch_length=ladle.Passes(2))
    )
    assert_rows(Loader(ladle.split(source, [8, 4])[0], 3, workers=workers))
    assert_rows(Loader(ladle.Concat([source, source]), 5, shuffle=True, workers=workers))
    whole = ladle.Concat([source, (source[0].astype(np.int8), source[1])])
    assert_rows(Loader(whole, 24, workers=workers))


def test_a_batch_is_a_copy():
    matrix = sparse.csr_array(DENSE)
    Loader(matrix, 12).peek().data[:] = 0
    Loader([matrix], 1, collate=list).peek()[0].data[:] = 0
    np.testing.assert_array_equal(matrix.toarray(), DENSE)


def test_draws_come_as_a_matrix_for_each_row():
    batch = next(iter(Loader(sparse.csr_array(DENSE), 4, draws=ladle.Draws(3)).batches()))
    for part in batch.microbatches(2):
        np.testing.assert_array_equal([one.toarray() for one in part.draws], DENSE[part.draw_ids])


def test_refusals_name_the_column():
    with pytest.raises(ValueError, match=r"source\[0\] is a sparse array of shape \(3,\)"):
        Loader((sparse.coo_array(np.ones(3)), np.arange(3)), 1)
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"source\['x'\] is a tensor.*SciPy"):
        Loader({"x": torch.eye(3).to_sparse()}, 1)


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)])
@pytest.mark.parametrize("form", FORMATS)
def test_a_dataset_of_scipy_rows(workers, form):
    rows = [sparse.csr_array(row[None]).asformat(form) for row in DENSE]
    with Loader(rows, 12, collate=sparse.vstack, workers=workers) as loader:
        np.testing.assert_array_equal(loader.peek().toarray(), DENSE)
    with Loader(rows, 12, workers=workers) as loader:
        _, second = next(iter(loader.batches())).microbatches(6)
    np.testing.assert_array_equal([row.toarray()[0] for row in second.data], DENSE[6:])


def unusual_tensors(torch, scale):
    dense = torch.eye(4) * scale
    with warnings.catch_warnings(action="ignore"):
        return {
            "coo": dense.to_sparse(),
            "uncoalesced": torch.sparse_coo_tensor([[0, 0]], [1.0, scale], (2,)),
            "csr": dense.to_sparse_csr(),
            "bsc": dense.to_sparse_bsc((2, 2)),
            "nested": torch.nested.nested_tensor([dense[0], dense[1, :2]]),
            "jagged": torch.nested.nested_tensor([dense[0], dense[1, :2]], layout=torch.jagged),
            "quantized": torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
            "float8": dense.to(torch.float8_e4m3fn),
            **({"mkldnn": dense.to_mkldnn()} if torch.backends.mkldnn.is_available() else {}),
        }


def spelled(tensor):
    if tensor.is_nested:
        return [part.tolist() for part in tensor.unbind()]
    plain = tensor.dequantize() if tensor.is_quantized else tensor.to_dense().float()
    return tensor.layout, tensor.dtype, plain.tolist()


@every_worker
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_unusual_tensors_with_a_collate_of_ones_own(workers):
    torch = pytest.importorskip("torch")
    rows = [unusual_tensors(torch, scale) for scale in range(1, 6)]
    options = {
        "echo": ladle.Echo(2, buffer=16),
        "cache": ladle.Cache("1MB"),
        "epoch_length": ladle.Passes(2),
    }
    with Loader(rows, 1, collate=list, workers=workers, **options) as loader:
        for batch in loader.batches():
            for index, sample in zip(batch.ids, batch.data, strict=True):
                assert list(map(spelled, sample.values())) == list(
                    map(spelled, rows[index].values())
                )


@pytest.mark.parametrize("workers", [0, ladle.Threads(1)])
def test_default_collation_refuses_unusual_tensors(workers):
    torch = pytest.importorskip("torch")
    for tensor in unusual_tensors(torch, 1).values():
        refused = pytest.raises(ladle.SampleError, match=r"sample\[0\] .*Convert it .*`collate`")
        with Loader([[tensor, 1]] * 2, 2, workers=workers) as loader, refused:
            loader.peek()
