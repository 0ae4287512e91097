"""The losses that compare scores or probabilities with classes."""

import warnings

from impl import dtypes
from impl.autograd.methods.indexing import checked_index
from impl.autograd.methods.operands import array_of, floats_of
from impl.autograd.tensor import Tensor, apply
from impl.nn.activations import logsigmoid
from impl.nn.loss_log import Classification, note_classification, note_mean, wants_means
from impl.nn.losses.base import REDUCTIONS, _Loss, _WeightedLoss, mean_over, reduce, valid_reduction
from impl.ops import losses

_CLASS_TYPES = (dtypes.int64._numpy, dtypes.uint8._numpy)
_KL_REDUCTIONS = ("batchmean", *REDUCTIONS)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0,
) -> Tensor:
    """Return the cross-entropy of the raw class scores in `input` against `target`.

    `nn.CrossEntropyLoss` has the formula.

    Args:
        input: The scores before any softmax, of shape `(N, C, ...)`, or `(C,)` for one sample.
        target: Class indices in the shape of `input` without C, or probabilities in its full shape.
        weight: A factor for each class, of shape `(C,)`.
        ignore_index: A class index whose samples add nothing to the loss, and do not count in the
            mean.
        reduction: `"mean"`, `"sum"`, or `"none"` for each sample's loss.
        label_smoothing: The fraction of each target that is spread evenly over all classes.

    Examples:
        >>> round(F.cross_entropy(impl.zeros(2, 4), impl.tensor([0, 3])).item(), 3)  # log(4)
        1.386
    """
    logits, dim = floats_of("cross_entropy", input, weight), _class_dim(input)
    _require_weights("cross_entropy", input, weight)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    if array_of(target, "cross_entropy").dtype.kind == "f" and target.shape == logits.shape:
        if ignore_index >= 0:
            raise RuntimeError("cross_entropy: ignore_index needs class indices as the target")
        note_classification(Classification(input, target))
        probs = target * (1 - label_smoothing) + label_smoothing / logits.shape[dim]
        return reduce(_sum_over_classes(-input.log_softmax(dim) * probs, weight), reduction)

    _require_classes("cross_entropy", input, target)
    note_classification(Classification(input, target, ignore_index))
    if logits.ndim == 2 and weight is None and not label_smoothing:
        loss = apply(losses.cross_entropy, input, target, ignore_index, valid_reduction(reduction))
        if reduction == "mean" and wants_means():
            counted = (target.long() != ignore_index).sum()
            return note_mean(loss.where(counted != 0, 0), len(target), counted)
        return loss
    log_probs = input.log_softmax(dim)
    terms, weights = _nll_terms(log_probs, target, weight, ignore_index)
    if label_smoothing:
        uniform = _sum_over_classes(-log_probs, weight) / logits.shape[dim]
        uniform = uniform.where(target != ignore_index, 0)
        terms = terms * (1 - label_smoothing) + uniform * label_smoothing
    return reduce(terms, reduction, weights)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Return the negative log-probability that `input` gives to each class in `target`.

    `input` holds log-probabilities `(N, C, ...)` or `(C,)`, and `target` holds class indices.
    `nn.NLLLoss` describes the other arguments.
    """
    floats_of("nll_loss", input, weight)
    _require_classes("nll_loss", input, target)
    _require_weights("nll_loss", input, weight)
    note_classification(Classification(input, target, ignore_index))
    terms, weights = _nll_terms(input, target, weight, ignore_index)
    return reduce(terms, reduction, weights)


def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """Return the Kullback-Leibler divergence of `target` from the log-probabilities in `input`.

    Pass `reduction="batchmean"` for its mean over the samples. `nn.KLDivLoss` has the formula and
    the other arguments.
    """
    for operand in (input, target):
        floats_of("kl_div", operand)
    if log_target:
        terms = target.exp() * (target - input)
    else:
        terms = target * (target.masked_fill(target == 0, 1).log() - input)
    if valid_reduction(reduction, _KL_REDUCTIONS) == "batchmean":
        return mean_over(terms.sum(), len(input) if input.ndim else 1)
    if reduction == "mean":
        warnings.warn(
            "kl_div: reduction='mean' divides by the number of classes too. Pass 'batchmean' for "
            "the mean divergence of a sample.",
            stacklevel=2,
        )
    return reduce(terms, reduction)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """Return the cross-entropy of yes-or-no probabilities against targets of the same shape.

    Both must lie between 0 and 1. `nn.BCELoss` has the formula and the other arguments.
    """
    _require_same_shape("binary_cross_entropy", input, target)
    note_classification(Classification(input, target, threshold=0.5))
    terms = apply(losses.binary_cross_entropy, input, target.to(input.dtype))
    return reduce(terms if weight is None else terms * weight.expand_as(terms), reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Return the cross-entropy of raw yes-or-no scores against targets of the same shape.

    It applies the sigmoid itself. `nn.BCEWithLogitsLoss` has the formula and the other arguments.
    """
    _require_same_shape("binary_cross_entropy_with_logits", input, target)
    note_classification(Classification(input, target, threshold=0))
    log_prob = logsigmoid(input)
    if pos_weight is not None:
        log_prob = log_prob * ((pos_weight.expand_as(input) - 1) * target + 1)
    terms = (1 - target) * input - log_prob
    return reduce(terms if weight is None else terms * weight.expand_as(terms), reduction)


def _class_dim(input: Tensor) -> int:
    """Return the dimension that runs over the classes: 1 in a batch, and 0 in a single sample."""
    return int(input._array.ndim > 1)


def _require_classes(function: str, input: Tensor, target: Tensor) -> None:
    """Raise unless `target` holds one integer class index for each sample of `input`."""
    shape, classes = input._array.shape, array_of(target, function)
    if not shape or classes.shape != (shape[:1] + shape[2:] if len(shape) > 1 else ()):
        raise ValueError(
            f"{function} takes input (N, C, ...) and class indices (N, ...), "
            f"got {shape} and {classes.shape}"
        )
    if classes.dtype not in _CLASS_TYPES:
        raise RuntimeError(f"{function} takes int64 class indices, not {target.dtype}. Use long().")


def _require_weights(function: str, input: Tensor, weight: Tensor | None) -> None:
    """Raise unless `weight` is None or has one value for each class of `input`."""
    if weight is not None and weight.shape != (input.size(_class_dim(input)),):
        raise RuntimeError(f"{function}: weight {weight.shape} needs one value for each class")


def _nll_terms(
    log_probs: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """Return each sample's negative log-likelihood, and its weight in the mean's denominator.

    The loss already includes the class weight. Both results are zero for an ignored sample.
    """
    target, dim = target.long(), _class_dim(log_probs)
    counted = target != ignore_index
    classes = checked_index(target.where(counted, 0), log_probs.size(dim), "the loss's target")
    terms = -log_probs.gather(dim, classes.unsqueeze(dim)).squeeze(dim)
    if weight is None:
        return terms.where(counted, 0), counted
    weights = weight.index_select(0, classes.flatten()).view(target.shape)
    return (terms * weights).where(counted, 0), weights.where(counted, 0)


def _sum_over_classes(by_class: Tensor, weight: Tensor | None) -> Tensor:
    """Sum `by_class` over its dimension of classes, with a factor for each if `weight` is given."""
    if weight is not None:
        by_class = by_class * weight.view(-1, *[1] * (by_class.ndim - 2))
    return by_class.sum(_class_dim(by_class))


def _require_same_shape(function: str, input: Tensor, target: Tensor) -> None:
    """Raise unless `input` and `target` are floating-point tensors of one shape."""
    if floats_of(function, input).shape != floats_of(function, target).shape:
        raise ValueError(f"{function}: target {target.shape} must have the shape {input.shape}")


class CrossEntropyLoss(_WeightedLoss):
    """The usual loss for classification, which compares raw class scores with the true classes.

        loss[n] = -weight[target[n]] * log_softmax(input[n])[target[n]]

    The mean divides by the sum of `weight[target[n]]` over the samples that are not ignored. If the
    targets are probabilities, the mean divides by the number of samples, and:

        loss[n] = -sum(weight * target[n] * log_softmax(input[n]))

    torch's `size_average` and `reduce` are not supported.

    Args:
        weight: A factor for each class, of shape `(C,)`. The default is 1 for all.
        ignore_index: A class index whose samples add nothing to the loss, such as that of padding.
        reduction: `"mean"`, `"sum"`, or `"none"` for each sample's loss.
        label_smoothing: The fraction of each target that is spread evenly over all classes.

    Shape:
        - Input: `(N, C)`, `(N, C, ...)` or `(C,)`, where C is the number of classes.
        - Target: int64 indices in that shape without C, or probabilities in that full shape.
        - Output: a single value, or with `"none"` the input's shape without C.

    Examples:
        >>> loss = nn.CrossEntropyLoss()
        >>> round(loss(impl.zeros(2, 4), impl.tensor([0, 3])).item(), 3)  # log(4)
        1.386
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss of the scores in `input` against the classes in `target`."""
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class NLLLoss(_WeightedLoss):
    """The negative log-likelihood, a classification loss for models that end in `LogSoftmax`.

        loss[n] = -weight[target[n]] * input[n, target[n]]

    The mean divides by the sum of `weight[target[n]]` over the samples that are not ignored.
    torch's `size_average` and `reduce` are not supported.

    Args:
        weight: A factor for each class, of shape `(C,)`. The default is 1 for all.
        ignore_index: A class index whose samples add nothing to the loss.
        reduction: `"mean"`, `"sum"`, or `"none"` for each sample's loss.

    Shape:
        - Input: log-probabilities `(N, C)`, `(N, C, ...)` or `(C,)`.
        - Target: int64 indices in that shape without C.
        - Output: a single value, or with `"none"` the target's shape.

    Examples:
        >>> nn.NLLLoss()(impl.tensor([[-1.0, -2.0], [-3.0, -4.0]]), impl.tensor([0, 1])).item()
        2.5
    """

    def __init__(
        self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss of the log-probabilities in `input` against the classes in `target`."""
        return nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class KLDivLoss(_Loss):
    """The Kullback-Leibler divergence, which compares two distributions, as in distillation.

        loss = target * (log(target) - input)

    The input holds log-probabilities, as `LogSoftmax` gives them. torch's `size_average` and
    `reduce` are not supported.

    Args:
        reduction: `"batchmean"` divides the sum by the size of the first dimension, which gives the
            mean divergence. `"mean"` divides by the number of elements, with a warning. `"sum"` and
            `"none"` are as for the other losses.
        log_target: Whether the target holds log-probabilities too, instead of probabilities.

    Shape:
        - Input and target: any one shape, usually `(N, C)`.
        - Output: a single value, or with `"none"` that shape.

    Examples:
        >>> guess, target = impl.tensor([[0.5, 0.5]]).log(), impl.tensor([[1.0, 0.0]])
        >>> round(nn.KLDivLoss(reduction="batchmean")(guess, target).item(), 3)  # log(2)
        0.693
    """

    _reductions = _KL_REDUCTIONS

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.log_target = log_target

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the divergence of `target` from the log-probabilities in `input`."""
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class BCELoss(_WeightedLoss):
    """The binary cross-entropy, for models that give the probability of a yes.

        loss = -weight * (target * log(input) + (1 - target) * log(1 - input))

    Each logarithm is kept at -100 or above, so the loss is finite. `BCEWithLogitsLoss` is more
    accurate than a `Sigmoid` followed by this loss. torch's `size_average` and `reduce` are not
    supported.

    Args:
        weight: A factor for each element, which is broadcast to the input's shape.
        reduction: `"mean"` or `"sum"` over all elements, or `"none"` for each element's loss.

    Shape:
        - Input and target: any one shape, with values between 0 and 1.
        - Output: a single value, or with `"none"` that shape.

    Examples:
        >>> round(nn.BCELoss()(impl.tensor([0.5]), impl.tensor([1.0])).item(), 3)  # log(2)
        0.693
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss of the probabilities in `input` against those in `target`."""
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """The binary cross-entropy of raw scores, which stays accurate where a sigmoid saturates.

        p = sigmoid(input)
        loss = -weight * (pos_weight * target * log(p) + (1 - target) * log(1 - p))

    torch's `size_average` and `reduce` are not supported.

    Args:
        weight: A factor for each element, which is broadcast to the input's shape.
        reduction: `"mean"` or `"sum"` over all elements, or `"none"` for each element's loss.
        pos_weight: A factor for positive targets only, to balance rare labels. It is broadcast to
            the input's shape, so a vector has one value for each label.

    Shape:
        - Input and target: any one shape. The targets are floating-point, between 0 and 1.
        - Output: a single value, or with `"none"` that shape.

    Examples:
        >>> round(nn.BCEWithLogitsLoss()(impl.zeros(1), impl.ones(1)).item(), 3)  # log(2)
        0.693
    """

    pos_weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss of the scores in `input` against the probabilities in `target`."""
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )
