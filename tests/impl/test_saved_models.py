import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import impl
from impl import describe, models, nn
from impl.serialization import container
from reference_torch import models as torch_models
from tests.impl.train import small
from tests.torch_oracle import assert_close

VERSION_1 = Path(__file__).parents[1] / "saved" / "version_1"


def layers_of_version_1():
    """Build a model of the first release's layers, with no argument left at its default."""
    shared, bare = nn.Linear(2, 2, dtype=impl.float64), nn.Linear(2, 3, bias=False)
    tied = nn.Embedding(3, 2, padding_idx=-1)
    tied.weight = bare.weight.requires_grad_(False)
    encoder = nn.TransformerEncoderLayer(4, 2, 6, 0.3, "gelu", 1e-3, True, True, False)
    weights = impl.rand(3)
    return nn.ModuleList([
        nn.Sequential({"a": shared, "b": nn.Identity(), "again": shared}), bare, tied,
        nn.ModuleDict({"x": nn.Tanh(), "y": nn.Module()}), nn.ParameterList([impl.ones(2)]),
        nn.GELU("tanh"), nn.LeakyReLU(0.3, True), nn.LogSoftmax(1), nn.Softmax(0), nn.ReLU(True),
        nn.SiLU(True), nn.Sigmoid(), nn.Dropout(0.1, True).eval(), nn.Dropout2d(0.2),
        nn.Flatten(0, 2), nn.Unflatten(1, (2, 3)), nn.AdaptiveAvgPool2d((None, 2)),
        nn.AvgPool2d((2, 3), 1, 1, True, False, 5), nn.MaxPool2d(3, 2, 1, 2, ceil_mode=True),
        nn.Conv2d(2, 4, (1, 3), 2, 1, 2, 2, False, "reflect"), nn.Conv2d(1, 1, 2, padding="same"),
        nn.BatchNorm1d(2, 0.1, None, False), nn.BatchNorm2d(2, track_running_stats=False),
        nn.SyncBatchNorm(2), nn.GroupNorm(2, 4, 0.1, False), nn.LayerNorm((2, 3), 0.1, bias=False),
        nn.MultiheadAttention(4, 2, 0.1, False, batch_first=True),
        nn.TransformerEncoder(encoder, 2, nn.LayerNorm(4)),
        nn.TransformerEncoderLayer(np.int64(4), 1, 2, activation=nn.SiLU()),
        nn.CrossEntropyLoss(weights, ignore_index=1, reduction="sum", label_smoothing=0.1),
        nn.NLLLoss(ignore_index=2), nn.BCELoss(weights), nn.BCEWithLogitsLoss(pos_weight=weights),
        nn.L1Loss(reduction="none"), nn.MSELoss(reduction="sum"),
    ])  # fmt: skip


def every_layer():
    """Build a model of every built-in layer, with no argument left at its default."""
    decoder = nn.TransformerDecoderLayer(4, 2, 6, 0.3, nn.ELU(0.5, True), 1e-3, True, True, False)
    return layers_of_version_1().extend([
        nn.RNN(2, 3, 2, "relu", False, True, 0.1, True), nn.GRU(2, 3, 2, False, True, 0.1, True),
        nn.LSTM(2, 3, 2, True, True, 0.1, True, 1), nn.RNNCell(2, 3, False, "relu"),
        nn.LSTMCell(2, 3), nn.GRUCell(2, 3, False), nn.TransformerDecoder(decoder, 2),
        nn.Transformer(4, 2, 1, 2, 6, 0.3, "gelu", None, None, 1e-3, True, True, False),
        nn.RMSNorm((2, 3), 0.1), nn.InstanceNorm2d(2, 0.1, 0.2, True, True, bias=False),
        nn.Conv1d(2, 4, 3, 2, 1, 2, 2, False, "reflect"), nn.MaxPool1d(3, 2, 1, 2, True, True),
        nn.ConvTranspose2d(2, 4, (1, 3), 2, 1, (0, 1), 2, False, 2), nn.AdaptiveAvgPool1d(2),
        nn.AvgPool1d(3, 2, 1, True, False), nn.AdaptiveMaxPool1d(2, True), nn.ReLU6(True),
        nn.AdaptiveMaxPool2d((None, 2)), nn.Upsample(None, (2, 1.5), "bilinear", True, True),
        nn.PixelShuffle(2), nn.PixelUnshuffle(3), nn.Hardswish(True), nn.Hardsigmoid(True),
        nn.Softplus(2, 9), nn.ZeroPad1d(1), nn.ZeroPad2d((1, 2, 3, 4)), nn.ConstantPad1d(1, 2.5),
        nn.ConstantPad2d(1, -impl.inf), nn.ReflectionPad1d(1), nn.ReflectionPad2d(1),
        nn.ReplicationPad1d(1), nn.ReplicationPad2d(1), nn.CircularPad1d(1), nn.CircularPad2d(1),
        nn.HuberLoss("sum", 2), nn.SmoothL1Loss(reduction="sum", beta=2),
        nn.KLDivLoss(reduction="batchmean", log_target=True), nn.PReLU(3, 0.1),
        nn.ParameterDict([("b", impl.ones(2)), ("a", impl.ones(1))]), nn.CosineSimilarity(0, 0.1),
    ])  # fmt: skip


def facts(model):
    """Return the model's public attributes as plain data, showing which objects are shared."""
    numbers = {}

    def plain(value):
        if isinstance(value, impl.Tensor):
            content = type(value), value.dtype, value.requires_grad, value.tolist()
        elif isinstance(value, nn.Module):
            attributes = ({"training": True} | vars(value)).items()
            content = type(value), {k: plain(x) for k, x in sorted(attributes) if k[0] != "_"}
        else:
            return value
        return numbers.setdefault(id(value), len(numbers)), content

    return plain(model), list(model.state_dict())


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.gz"])
def test_every_built_in_layer_loads_without_code(tmp_path, name, device):
    model = every_layer().to(device)
    kinds = {getattr(nn, name) for name in nn.__all__ if name[0].isupper()}
    assert {type(each) for each in model.modules()} == kinds - {nn.Parameter, nn.DataParallel}
    impl.save_model(
        model, tmp_path / name, description="ü\n", version="2", epochs=3, final_loss=0.5
    )
    draw = impl.rand(1, generator=impl.manual_seed(5)).item()
    impl.manual_seed(5)
    assert facts(impl.load_model(tmp_path / name)) == facts(model)
    assert impl.rand(1).item() == draw
    info = {"description": "ü\n", "version": "2", "epochs": 3, "final_loss": 0.5}
    assert impl.model_info(tmp_path / name) == info
    content = (tmp_path / name).read_bytes()
    in_torch = safetensors.torch.load(gzip.decompress(content) if name[-3:] == ".gz" else content)
    assert in_torch.keys() == model.state_dict().keys()


def test_a_model_with_code_of_its_own_needs_that_code(tmp_path):
    class Mine(nn.Linear):
        pass

    hooked = nn.Linear(2, 2)
    hooked.register_forward_hook(print)
    grown = nn.Linear(1, 2)
    grown.weight = nn.Parameter(impl.ones(2, 2))
    for layer, cause in [
        (grown, "a layer no longer fits"),
        (Mine(2, 2), "0 is a Mine"),
        (hooked, "0 has a forward hook"),
    ]:
        impl.save_model(model := nn.Sequential(layer), tmp_path / "m")
        with pytest.raises(ValueError, match=f"/m has no architecture, since {cause}"):
            impl.load_model(tmp_path / "m")
        filled = impl.load_model(tmp_path / "m", nn.Sequential(Mine(2, 2)))
        assert impl.compare_parameters(filled, model) == {}
    with pytest.raises(ValueError, match=r"/m: .*0.weight has shape \(2, 2\), expected \(2, 3\)"):
        impl.load_model(tmp_path / "m", nn.Sequential(Mine(3, 2)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer": "init"}, "no layer 'init'"),
        ({"arguments": {"in_features": 5, "out_features": 2}}, "expected"),
    ],
)
def test_an_architecture_can_name_only_layers_that_fit(tmp_path, change, cause):
    impl.save_model(nn.Linear(2, 2), tmp_path / "m")
    tensors, metadata = container.read(tmp_path / "m")
    edited = json.loads(metadata["model"])
    edited["architecture"] |= change
    container.write(tmp_path / "m", tensors, {"model": json.dumps(edited)})
    with pytest.raises(ValueError, match=f"/m: its architecture cannot be built.*{cause}"):
        impl.load_model(tmp_path / "m")


@pytest.mark.parametrize("name", ["w", "w.gz"])
def test_no_flipped_bit_and_no_cut_goes_unnoticed(tmp_path, name):
    impl.save_model(model := nn.Linear(2, 1), path := tmp_path / name)
    intact = path.read_bytes()
    flips = [
        intact[:at] + bytes([intact[at] ^ 1 << at % 8]) + intact[at + 1 :]
        for at in range(10 * (name == "w.gz"), len(intact))  # gzip's own header holds no content
    ]
    harmless = 0
    for content in [*flips, *(intact[:length] for length in range(0, len(intact), 7))]:
        path.write_bytes(content)
        try:
            assert facts(impl.load_model(path)) == facts(model)
            harmless += 1
        except impl.DamagedFileError as error:
            assert str(path) in str(error)  # noqa: PT017
    assert harmless <= 3 * (name == "w.gz")  # the same content can be deflated in several ways


def test_saving_again_gives_the_same_bytes_and_keeps_a_link_and_a_mode(tmp_path):
    model, contents = nn.Linear(1, 1), set()
    (tmp_path / "private").touch(0o600)
    (tmp_path / "link").symlink_to("private")
    for _ in range(10):
        impl.save_model(model, tmp_path / "link")
        contents.add((tmp_path / "private").read_bytes())
    assert (len(contents), (tmp_path / "private").stat().st_mode & 0o777) == (1, 0o600)
    assert impl.compare_parameters(tmp_path / "private", model) == {}


def test_weights_go_to_torch_and_back_with_the_same_logits(tmp_path):
    ours, theirs = models.cnn((1, 16, 16), 3), torch_models.cnn((1, 16, 16), 3)
    ours[7].weight = nn.Parameter(impl.randn(16, 64).T)
    ours[9].weight = nn.Parameter(impl.randn(6, 70)[::2, 3:67] / 8)
    images = impl.randn(5, 1, 16, 16)
    impl.save_model(ours, tmp_path / "ours")
    theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "ours"))
    assert_close(ours(images), theirs(torch.tensor(images.numpy())))
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "theirs")
    back = impl.load_model(tmp_path / "theirs", models.cnn((1, 16, 16), 3))
    assert impl.compare_parameters(back, ours) == {}
    assert_close(back(images), theirs(torch.tensor(images.numpy())))


def test_copy_compare_and_summarise(tmp_path):
    first, second = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    first.running_mean.copy_(impl.tensor([impl.nan, 3]))
    first.bias.detach().copy_(impl.tensor([0.25, -0.5]))
    assert impl.compare_parameters(first, second) == {"bias": 0.5, "running_mean": impl.inf}
    assert list(impl.compare_parameters(first, second, atol=0.5)) == ["running_mean"]
    assert impl.compare_parameters({"a": impl.ones(1)}, {"a": impl.ones(1, 1)}) == {"a": impl.inf}
    impl.save(first.state_dict(), tmp_path / "w")
    impl.copy_parameters(tmp_path / "w", second)
    assert impl.compare_parameters(second, first) == {}
    impl.save({"model": first.state_dict(), "epoch": 3}, tmp_path / "both")
    assert impl.compare_parameters(tmp_path / "both", first) == {}
    assert impl.compare_parameters({"n": impl.tensor(2**60)}, {"n": impl.tensor(2**60 + 1)})
    with pytest.raises(ValueError, match="the dict holds more than tensors by name"):
        impl.summarise_parameters({"epoch": 3})
    summary = impl.summarise_parameters(first)
    assert summary.loc["bias"].tolist() == [(2,), "float32", 2, -0.125, 0.375, -0.5, 0.25, 0]
    assert summary.loc["running_mean", ["mean", "non_finite"]].tolist() == [3, 1]


def test_files_of_version_1_still_load(tmp_path):
    """The files were written by `small.trained(epochs=...)`, and must never be regenerated."""
    model = impl.load_model(VERSION_1 / "model.safetensors.gz").eval()
    assert repr(model) == repr(small.network())
    assert impl.compare_parameters(model, VERSION_1 / "weights.safetensors") == {}
    assert impl.model_info(VERSION_1 / "model.safetensors.gz")["epochs"] == 3
    layers = impl.load_model(VERSION_1 / "every_layer.safetensors.gz")
    assert facts(layers) == facts(
        impl.load_model(VERSION_1 / "every_layer.safetensors.gz", layers_of_version_1())
    )

    name = "checkpoint-000000008.safetensors"
    (tmp_path / name).write_bytes((VERSION_1 / name).read_bytes())
    resumed = small.trained(checkpoints=tmp_path)
    assert resumed.resumed
    assert len(resumed.monitor.epochs) == 3
    assert impl.compare_parameters(resumed.model, model, atol=1e-4) == {}  # rounding varies


def test_the_command_describes_each_kind_of_file(tmp_path, capsys):
    impl.save_model(nn.ReLU(), tmp_path / "odd", description="\x1b[2J")
    names = ["model.safetensors.gz", "checkpoint-000000008.safetensors", "weights.safetensors"]
    assert describe.main([*(str(VERSION_1 / name) for name in names), str(tmp_path / "odd")]) == 0
    out = capsys.readouterr().out
    for text in ["a model", "epochs: 3", "(0): Linear(in_features=6", "a checkpoint", "\\x1b[2J"]:
        assert text in out
    assert "place: 1 epochs and 2 steps" in out
    assert out.count("format version 1, checksum verified") == 4
    assert describe.main([__file__]) == 2
    assert "not a whole safetensors file" in capsys.readouterr().err
