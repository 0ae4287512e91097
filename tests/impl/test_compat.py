"""What PyTorch scripts say around a model, and the error for a name that rankwise lacks."""

import importlib
import inspect
import pickle
import subprocess
import sys
import warnings

import cloudpickle
import numpy as np
import pytest
import torch

import impl
import impl.distributed
from impl import generator, nn
from impl.compat import paths
from impl.train import Trainer
from tests.impl.compiler.twins import agree, batches, bits, network, training
from tests.torch_oracle import OURS, assert_close, torch_state

SCRIPT = """
import os, sys
import impl as torch
import impl.backends.cudnn as cudnn
import impl.distributed as dist
import impl.multiprocessing as mp
from impl.cuda.amp import GradScaler
from impl.nn.parallel.distributed import DistributedDataParallel

def main(rank, size):
    cudnn.benchmark = True
    assert not dist.is_initialized()
    dist.init_process_group("gloo", rank=rank, world_size=size)
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    GradScaler(enabled=False).scale(model(torch.FloatTensor([[rank + 1]])).sum()).backward()
    if rank == 0:
        print(model.module.weight.grad.item(), os.environ["MASTER_PORT"], sys.argv[1:])
    dist.destroy_process_group()
    if rank == 1:
        sys.exit(0)
    return (x for x in "cannot be pickled")

if __name__ == "__main__":
    os.environ["MASTER_PORT"] = "12355"
    mp.set_start_method("spawn")
    print(mp.spawn(main, args=(2,), nprocs=2, join=True))
"""


@pytest.mark.slow
def test_a_script_spawns_ranks_that_initialise_their_own_group(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script, "--flag"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(done.stdout.splitlines()) == ["1.5 12355 ['--flag']", "None"]


@pytest.mark.parametrize("option", [{"join": False}, {"start_method": "fork"}])
def test_spawn_refuses_what_it_cannot_do(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        impl.multiprocessing.spawn(print, **option)


@pytest.mark.parametrize(
    "name",
    [
        "multiprocessing.spawn",
        "autocast",
        "GradScaler",
        "cuda.amp.autocast",
        "accelerator.current_accelerator",
        "use_deterministic_algorithms",
        "set_rng_state",
        "nn.DataParallel",
        "nn.parallel.data_parallel",
        "optim.LBFGS",
        "distributed.get_default_backend_for_device",
    ],
)
def test_the_parameters_are_torchs(name):
    ours, theirs = (eval(f"fw.{name}", {"fw": fw}) for fw in (impl, torch))
    ours, theirs = (x.__init__ if inspect.isclass(x) else x for x in (ours, theirs))
    assert [*inspect.signature(ours).parameters] == [*inspect.signature(theirs).parameters]


def test_every_import_path_is_one_of_torchs_and_gives_our_own_objects():
    for path, source in paths.ALIASES.items():
        alias, theirs = (importlib.import_module(x + path[4:]) for x in ("impl", "torch"))
        ours = vars(importlib.import_module(source))
        shared = {name for name in vars(theirs) if name[0] != "_" and callable(ours.get(name))}
        assert all(getattr(alias, name) is ours[name] for name in shared)
        assert cloudpickle.loads(cloudpickle.dumps(alias)) is alias
    for path in paths.PRIVATE_CLASSES:
        assert all(inspect.isclass(eval("fw" + path[4:], {"fw": fw})) for fw in (impl, torch))
    from impl.nn.modules.batchnorm import _BatchNorm
    from impl.nn.modules.utils import _pair

    assert [isinstance(x, _BatchNorm) for x in (nn.BatchNorm2d(1), nn.LayerNorm(1))] == [
        True,
        False,
    ]
    assert nn.modules.conv.Conv2d is nn.modules.Conv2d is nn.Conv2d
    assert (_pair(3), _pair([1, 2])) == ((3, 3), (1, 2))


@pytest.mark.parametrize(
    "owner",
    [
        *(impl, nn, nn.functional, nn.init, nn.modules.loss, impl.optim, impl.optim.lr_scheduler),
        *(impl.cuda, impl.backends.cudnn, impl.multiprocessing, impl.distributed, impl.data),
        *(impl.ones(1), nn.Parameter(impl.ones(1))),
    ],
    ids=lambda owner: getattr(owner, "__name__", type(owner).__name__),
)
def test_a_missing_name_gets_one_line_that_says_what_to_do(owner):
    pattern = r"^[^\n]* has no attribute 'fft'\. .*docs/framework\.md.*impl\.train\.Trainer.*$"
    with pytest.raises(AttributeError, match=pattern) as caught:
        _ = owner.fft
    assert caught.value.name == "fft"  # from which Python suggests a similar name
    assert not hasattr(owner, "__wrapped__")


def test_an_error_inside_a_property_of_a_tensor_is_not_hidden():
    class Broken(impl.Tensor):
        odd = property(lambda self: None.typo)

    with pytest.raises(AttributeError, match="'typo'"):
        _ = Broken(1).odd


def mixed_precision_step(model, enabled):
    optimizer = impl.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scaler = impl.amp.GradScaler("cpu", enabled=enabled)
    scaler.load_state_dict(scaler.state_dict())

    def step(x, y):
        optimizer.zero_grad()
        with impl.autocast(device_type="cpu", dtype=impl.bfloat16, enabled=enabled):
            loss = nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step


def test_a_step_with_disabled_mixed_precision_is_the_plain_step_and_is_replayed():
    def program(wrap, make=lambda model: mixed_precision_step(model, False)):
        impl.manual_seed(0)
        step = wrap(make(model := network()))
        return [step(*batch) for batch in batches(4)], model.state_dict()

    with warnings.catch_warnings(action="error"):
        assert bits(program(impl.compile)) == bits(program(lambda step: step, training))
    assert agree(program).replays == 2


@pytest.mark.parametrize(
    "enable",
    [
        lambda: impl.autocast("cpu"),
        lambda: impl.cuda.amp.autocast(),
        lambda: impl.amp.GradScaler(),
        lambda: impl.cuda.amp.GradScaler(1024.0),
    ],
)
def test_enabling_mixed_precision_warns_at_the_users_line(enable):
    with pytest.warns(UserWarning, match="is disabled, since rankwise has no mixed") as caught:
        enable()
    assert [each.filename for each in caught] == [__file__]


def test_flags_keep_what_they_are_given(monkeypatch):
    monkeypatch.setattr(impl.backends.cuda.matmul, "allow_tf32", True)
    assert importlib.import_module("impl.backends.cuda").matmul.allow_tf32
    impl.set_float32_matmul_precision("high")
    assert impl.get_float32_matmul_precision() == "high"
    impl.set_float32_matmul_precision("highest")
    with pytest.raises(ValueError, match="highest, high, medium"):
        impl.set_float32_matmul_precision("low")


def test_the_accelerator_is_the_gpu(gpus):
    assert impl.accelerator.current_accelerator() == impl.device("cuda")
    impl.accelerator.set_device_index(0)
    assert impl.accelerator.current_device_index() == impl.cuda.current_device() == 0
    with pytest.warns(UserWarning, match="scatter_add"):
        impl.use_deterministic_algorithms(True)
    x = impl.cuda.LongTensor([1.5, 2])
    assert (x.is_cuda, x.tolist(), isinstance(x, impl.LongTensor)) == (True, [1, 2], False)
    assert isinstance(x.type(impl.FloatTensor), impl.FloatTensor)
    assert isinstance(impl.ones(1).pin_memory().type(impl.cuda.IntTensor), impl.cuda.IntTensor)
    for pin in (x.pin_memory, lambda: impl.ones(1, device="cuda", pin_memory=True)):
        with pytest.raises(RuntimeError, match="pin_memory is for tensors on the CPU"):
            pin()


@pytest.mark.parametrize("name", ["FloatTensor", "LongTensor", "ByteTensor", "BoolTensor"])
def test_a_tensor_type_makes_what_torchs_makes(name):
    def made(fw):
        kind = getattr(fw, name)
        sized = [kind(), kind(2, 3), kind(fw.Size([2, 3])), kind(np.int64(4))]
        filled = [kind([2, 3]), kind([[1.7], [0]]), kind(np.arange(2.0)), fw.ones(2).type(kind)]
        assert all(isinstance(x, kind) and type(x) is fw.Tensor for x in (*sized, *filled))
        assert not isinstance(fw.ones(1).double(), kind)
        return [tuple(x.shape) for x in sized], repr([x.tolist() for x in filled])

    assert made(impl) == made(torch)
    assert pickle.loads(pickle.dumps(kind := getattr(impl.cuda, name))) is kind


@pytest.mark.parametrize("dtype", ["float64", "int64", "bool"])
def test_new_makes_what_torchs_makes(dtype, device):
    def made(fw):
        x = fw.ones(2, 3, dtype=getattr(fw, dtype))
        sized = [x.new(), x.new(4), x.new(2, 1), x.new(x.size())]
        filled = [x.new([2, 3]), x.new((2, 3)), x.new([[1.7], [0]]), x.new(x)]
        assert all((y.dtype, y.device) == (x.dtype, x.device) for y in (*sized, *filled))
        return [tuple(y.shape) for y in sized], repr([y.tolist() for y in filled])

    assert made(OURS[device]) == made(torch)


def test_a_variable_is_a_detached_tensor_as_in_torch():
    def facts(fw):
        Variable, x = fw.autograd.Variable, fw.ones(2, requires_grad=True)
        cut, leaf = Variable(2 * x), Variable(x, requires_grad=True)
        (cut * leaf).sum().backward()
        Variable(x).add_(1)
        with pytest.warns(UserWarning, match="volatile"):
            Variable(x, volatile=True)
        with pytest.raises(TypeError, match="list"):
            Variable([1.0])
        kinds = type(leaf) is fw.Tensor, isinstance(x, Variable), isinstance(1.0, Variable)
        return kinds, cut.requires_grad, x.grad, x.tolist(), leaf.grad.tolist()

    assert facts(impl) == facts(torch)


@pytest.mark.parametrize("name", [x for x in torch.nn.init.__all__ if x + "_" in nn.init.__all__])
def test_a_deprecated_initialiser_warns_and_fills_as_the_present_one_does(name):
    args = [0.5] if name == "constant" else []
    for fw in (impl, torch):
        old, new = fw.zeros(2, 3), fw.zeros(2, 3)
        fw.manual_seed(0)
        with pytest.warns(FutureWarning, match=f"{name}_") as caught:
            getattr(fw.nn.init, name)(old, *args)
        fw.manual_seed(0)
        assert fw.equal(old, getattr(fw.nn.init, f"{name}_")(new, *args))
        assert [each.filename for each in caught] == [__file__]


def test_the_queries_about_devices_answer_as_torchs():
    def answers(fw):
        backend_for = fw.distributed.get_default_backend_for_device
        backends = [backend_for(x) for x in ("cpu", "cuda:1", fw.device("cuda"))]
        return backends, fw.xpu.is_available(), fw.xpu.device_count()

    assert answers(impl) == answers(torch)


def test_data_parallel_on_one_device_is_its_module_under_torchs_keys(device):
    ours, theirs = nn.DataParallel(nn.Linear(3, 2), [0]), torch.nn.Linear(3, 2)
    torch.nn.DataParallel(theirs, [0]).cpu().load_state_dict(torch_state(ours))
    expected = theirs(torch.eye(3))
    step = impl.compile(impl.no_grad()(lambda x: ours(input=x)))
    outputs = [step(impl.eye(3)) for _ in range(2)]
    outputs += [nn.parallel.data_parallel(ours.module, impl.eye(3), [0]), ours(impl.eye(3))]
    for output in outputs:
        assert_close(output, expected)
        assert output.device == ours.module.weight.device
    outputs[-1].square().sum().backward(), expected.square().sum().backward()
    assert_close(ours.module.weight.grad, theirs.weight.grad)
    assert (step.replays, ours.module.weight.is_cuda) == (1, impl.cuda.is_available())


def test_data_parallel_is_saved_without_an_architecture(tmp_path):
    impl.save_model(model := nn.DataParallel(nn.Linear(3, 2), []), tmp_path / "m")
    with pytest.raises(ValueError, match="no architecture, since the model is a DataParallel"):
        impl.load_model(tmp_path / "m")
    loaded = impl.load_model(tmp_path / "m", nn.DataParallel(nn.Linear(3, 2), []))
    assert impl.compare_parameters(loaded, model) == {}


def test_data_parallel_points_to_trainer_for_several_gpus(monkeypatch):
    with pytest.raises(NotImplementedError, match=r"not 3\. .*Trainer"):
        nn.parallel.data_parallel(nn.ReLU(), impl.ones(3), range(3))
    monkeypatch.setattr("impl.backend.gpus.count", lambda: 2)
    with pytest.raises(NotImplementedError, match=r"not 2\. .*device_ids=\[0\].*Trainer"):
        nn.DataParallel(nn.ReLU())


def test_data_parallel_trains_as_its_module_does(device):
    def trained(wrap):
        impl.manual_seed(0)
        model = wrap(nn.Linear(3, 3).to(device))
        optimizer = impl.optim.SGD(model.parameters(), 0.1)
        trainer = Trainer(model, optimizer, nn.MSELoss(), workers=1)
        trainer.fit((impl.eye(3), impl.eye(3)), epochs=2, batch_size=1)
        return bits(list(model.parameters()))

    assert trained(lambda model: nn.DataParallel(model, ["cuda"])) == trained(lambda model: model)


def test_the_random_state_survives_a_file_in_the_middle_of_a_stream(tmp_path):
    def draws():
        first = [impl.rand(3), impl.randn(2), impl.tensor(impl.initial_seed())]
        generator.select_substream(2)
        return bits([*first, impl.rand(1)])

    generator.select_stream(7, 1, 0)
    impl.rand(1)  # which leaves half of a 64-bit draw for the next
    impl.save(impl.get_rng_state(), tmp_path / "state")
    expected = draws()
    impl.manual_seed(1)
    impl.set_rng_state(impl.load(tmp_path / "state"))
    with pytest.raises(RuntimeError, match="not a state"):
        impl.set_rng_state(impl.tensor(torch.get_rng_state().numpy()))
    assert draws() == expected


def test_a_step_that_rewinds_the_generator_runs_eagerly():
    def program(wrap):
        @wrap
        def step():
            state, first = impl.get_rng_state(), impl.rand(2)
            impl.set_rng_state(state)
            return first, impl.rand(2)

        return [step() for _ in range(3)]

    assert agree(program).reason == "it reads the state of the random generator"
