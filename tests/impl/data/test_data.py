import gzip

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from impl.data import images
from impl.data.order import batches, epoch_order, share


def test_mnist_is_whole_and_standardised(mnist):
    assert mnist.train.pixels.shape == (60_000, 1, 28, 28)
    assert mnist.test.pixels.shape == (10_000, 1, 28, 28)
    assert mnist.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    inputs = mnist.standardise(mnist.train.pixels)
    assert inputs.dtype == np.float32
    assert (inputs.mean(), inputs.std()) == pytest.approx((0, 1), abs=1e-3)


@pytest.mark.parametrize("content", [None, b"<html>", gzip.compress(b"other"), b"\x1f\x8b\x08"])
def test_a_damaged_install_is_an_error(content, tmp_path, monkeypatch):
    folder = tmp_path / "files" / "mnist"
    folder.mkdir(parents=True)
    if content:
        (folder / "train-images-idx3-ubyte.gz").write_bytes(content)
    monkeypatch.setattr(images.resources, "files", lambda package: tmp_path)
    with pytest.raises(images.DataError, match=r"train-images.*Reinstall"):
        images.load_mnist()


@given(st.integers(1, 200), st.integers(1, 70), st.integers(1, 9))
def test_ranks_see_each_sample_once(samples, batch_size, ranks):
    seen = []
    for batch in batches(epoch_order(samples, 0, 0), batch_size):
        parts = [batch[share(len(batch), rank, ranks)].tolist() for rank in range(ranks)]
        assert parts == [part.tolist() for part in torch.tensor(batch).tensor_split(ranks)]
        seen += [sample for part in parts for sample in part]
    assert sorted(seen) == list(range(samples))


def test_each_seed_and_epoch_has_its_own_order():
    orders = {tuple(epoch_order(50, seed, epoch)) for seed in range(3) for epoch in range(3)}
    assert len(orders) == 9
    assert tuple(epoch_order(50, 1, 2)) in orders
    assert tuple(np.random.default_rng(0).permutation(50)) not in orders  # the weights' stream
