"""Layers, losses and containers, with the names and meanings of `torch.nn`.

Each file or folder of this package holds one kind of layer, both as functions and as classes. The
functions are gathered in `impl.nn.functional`.
"""

import importlib
from typing import TYPE_CHECKING

from impl.nn import functional, init, utils
from impl.nn.activations import (
    ELU,
    GELU,
    Hardsigmoid,
    Hardswish,
    LeakyReLU,
    LogSoftmax,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from impl.nn.attention import MultiheadAttention
from impl.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from impl.nn.convolution import Conv1d, Conv2d, ConvTranspose2d
from impl.nn.dense import Embedding, Flatten, Identity, Linear, Unflatten
from impl.nn.dropout import Dropout, Dropout2d
from impl.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from impl.nn.module import Module, Parameter
from impl.nn.normalisation import (
    BatchNorm1d,
    BatchNorm2d,
    GroupNorm,
    InstanceNorm2d,
    LayerNorm,
    RMSNorm,
)
from impl.nn.padding import (
    CircularPad1d,
    CircularPad2d,
    ConstantPad1d,
    ConstantPad2d,
    ReflectionPad1d,
    ReflectionPad2d,
    ReplicationPad1d,
    ReplicationPad2d,
    ZeroPad1d,
    ZeroPad2d,
)
from impl.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
)
from impl.nn.recurrent.cells import GRUCell, LSTMCell, RNNCell
from impl.nn.recurrent.layers import GRU, LSTM, RNN
from impl.nn.resampling import PixelShuffle, PixelUnshuffle, Upsample
from impl.nn.similarity import CosineSimilarity
from impl.nn.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "CircularPad1d",
    "CircularPad2d",
    "ConstantPad1d",
    "ConstantPad2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "CosineSimilarity",
    "CrossEntropyLoss",
    "DataParallel",
    "Dropout",
    "Dropout2d",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "HuberLoss",
    "Identity",
    "InstanceNorm2d",
    "KLDivLoss",
    "L1Loss",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "PReLU",
    "Parameter",
    "ParameterDict",
    "ParameterList",
    "PixelShuffle",
    "PixelUnshuffle",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "ReLU6",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "SyncBatchNorm",
    "Tanh",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Unflatten",
    "Upsample",
    "ZeroPad1d",
    "ZeroPad2d",
    "functional",
    "init",
    "utils",
]


# These names need `impl.parallel`, which imports this package, so they load on first use.
# Type checkers must not see `__getattr__`, or they would accept any misspelt name.
if TYPE_CHECKING:
    from impl.nn import parallel as parallel
    from impl.nn.parallel import DataParallel
    from impl.parallel import SyncBatchNorm
else:

    def __getattr__(name: str) -> object:
        if name == "parallel":
            return importlib.import_module("impl.nn.parallel")
        if name == "DataParallel":
            return importlib.import_module("impl.nn.parallel").DataParallel
        if name == "SyncBatchNorm":
            return importlib.import_module("impl.parallel").SyncBatchNorm
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
