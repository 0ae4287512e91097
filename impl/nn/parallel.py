"""The names of `torch.nn.parallel`: `DistributedDataParallel`, and `DataParallel` on one device."""

from collections.abc import Mapping, Sequence
from typing import Any

from impl.autograd.methods.conversion import to_device
from impl.backend import gpus
from impl.devices import Device
from impl.nn.module import Module
from impl.parallel import DistributedDataParallel

__all__ = ["DataParallel", "DistributedDataParallel", "data_parallel"]


class DataParallel(Module):
    """A wrapper that runs a module on one GPU, or simply calls it if there is no GPU.

    It moves the module to the GPU, and each call's tensors to the module. Unlike torch's, it cannot
    divide a batch among several GPUs, which is the job of `Trainer`. As in torch, the keys of its
    `state_dict` start with `module.`.

    Args:
        module: The module to wrap. It becomes the attribute `module`.
        device_ids: A list with the GPU. The default is all GPUs, so with several it must be given.
        output_device: Without effect for one GPU, as in torch.
        dim: Without effect too, since the batch stays whole.

    Raises:
        NotImplementedError: If `device_ids` stands for more than one GPU.

    Examples:
        >>> list(nn.DataParallel(nn.Linear(3, 2), device_ids=[0]).state_dict())
        ['module.weight', 'module.bias']
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.device_ids = _at_most_one_gpu("DataParallel", device_ids)
        self.module = module.cuda(*self.device_ids) if self.device_ids else module

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Return the module's output for these arguments."""
        if self.device_ids:
            # `Trainer` puts each rank's copy of the module on that rank's own GPU.
            device = next((x.device for x in self.module.parameters()), self.device_ids[0])
            inputs, kwargs = to_device((inputs, kwargs), device)
        return self.module(*inputs, **kwargs)


def data_parallel(
    module: Module,
    inputs: Any,
    device_ids: Sequence[Device] | None = None,
    output_device: Device = None,
    dim: int = 0,
    module_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Call `module` as `DataParallel` would. If there is a GPU, the module must be on it already.

    `inputs` is the module's one argument or a tuple of them, and `module_kwargs` are its keywords.

    Examples:
        >>> nn.parallel.data_parallel(nn.ReLU(), impl.tensor([-1.0, 2.0]), [0]).tolist()
        [0.0, 2.0]
    """
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    kwargs = dict(module_kwargs or {})
    if indices := _at_most_one_gpu("data_parallel", device_ids):
        inputs, kwargs = to_device((inputs, kwargs), indices[0])
    return module(*inputs, **kwargs)


def _at_most_one_gpu(caller: str, device_ids: Sequence[Device] | None) -> list[int]:
    """Return a list with the index of the GPU to use, which is empty if this process has none."""
    wanted = range(gpus.count()) if device_ids is None else device_ids
    if len(wanted) > 1:
        raise NotImplementedError(
            f"{caller} runs on one GPU, not {len(wanted)}. Pass device_ids=[0], or train the plain "
            f"module on all of them with impl.train.Trainer(..., workers={len(wanted)})."
        )
    return [gpus.index_of(each) for each in wanted] if gpus.count() else []
