import os

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import impl


def test_torch_and_we_read_what_was_saved(tmp_path):
    matrix = impl.randn(3, 4)
    state = {"t": matrix.T, "slice": matrix[:, ::2], "one": impl.tensor(7), "none": impl.ones(0)}
    impl.save(state, tmp_path / "w")
    for loaded in (impl.load(tmp_path / "w"), safetensors.torch.load_file(tmp_path / "w")):
        assert loaded.keys() == state.keys()
        for name, tensor in state.items():
            np.testing.assert_array_equal(loaded[name].numpy(), tensor.numpy(), strict=True)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    impl.save({"a": impl.ones(1)}, tmp_path / "w")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"No space left on device: .*/w'"):
        impl.save({"a": impl.zeros(1)}, tmp_path / "w")
    assert impl.load(tmp_path / "w")["a"].item() == 1
    assert [path.name for path in tmp_path.iterdir()] == ["w"]


def test_a_pickle_a_cut_file_and_a_newer_format_are_refused(tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / "pickle")
    (tmp_path / "cut").write_bytes(safetensors.numpy.save({"a": np.ones(9)})[:-4])
    safetensors.numpy.save_file({"a": np.ones(9)}, tmp_path / "new", {"rankwise.format": "2"})
    for name, cause in [("pickle", "not a whole"), ("cut", "not a whole"), ("new", "version 2")]:
        with pytest.raises(ValueError, match=f"{name} .*{cause}"):
            impl.load(tmp_path / name)
