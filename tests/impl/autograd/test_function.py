import pytest

import impl
from tests.torch_oracle import assert_matches_torch


def product_and_difference(fw):
    class Both(fw.autograd.Function):
        @staticmethod
        def forward(ctx, a, scale, b):
            ctx.save_for_backward(a, b)
            ctx.scale = scale
            return a * b * scale, a - b

        @staticmethod
        def backward(ctx, of_product, of_difference):
            a, b = ctx.saved_tensors
            scaled = of_product * ctx.scale
            return scaled * b + of_difference, None, scaled * a - of_difference

    return Both.apply


@pytest.mark.parametrize("use", [lambda p, d: p * d, lambda p, d: p, lambda p, d: d])
def test_a_function_matches_torch(use):
    assert_matches_torch(lambda fw, a, b: use(*product_and_difference(fw)(a, 3, b)), (2, 3), (3,))


def test_changing_what_a_function_saved_is_an_error():
    a, b = impl.ones(1, requires_grad=True), impl.ones(1)
    product, _ = product_and_difference(impl)(a, 1, b)
    b.zero_()
    with pytest.raises(RuntimeError, match="Both saved for backward was modified"):
        product.backward()


@pytest.mark.parametrize(
    ("returned", "message"),
    [(lambda g: (g, g), "2 gradients for 1 inputs"), (lambda g: g[:1], r"shape \(1,\)")],
)
def test_a_wrong_backward_is_named(returned, message):
    class Wrong(impl.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, grad: returned(grad))

    with pytest.raises(RuntimeError, match=f"Wrong.backward returned .*{message}"):
        Wrong.apply(impl.ones(3, requires_grad=True)).sum().backward()


def test_the_rest_of_ctx_matches_torch():
    def use(fw, a):
        class Shift(fw.autograd.Function):
            @staticmethod
            def forward(x):
                return x.mul_(3), x * 2, x + 1

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.mark_dirty(inputs[0])
                ctx.mark_non_differentiable(output[1])
                ctx.set_materialize_grads(False)

            @staticmethod
            def backward(ctx, of_dirty, of_constant, of_unused):
                assert of_unused is None
                return of_dirty * 3

        x = a * 1
        view = x[1:]
        same, constant, _ = Shift.apply(x)
        assert (same is x, constant.requires_grad) == (True, False)
        return view * constant[1:]

    assert_matches_torch(use, (3,))


@pytest.mark.parametrize("changed", [0, 1])
def test_an_output_that_is_the_input_cannot_bypass_backward(changed):
    class Reversed(impl.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, grad: -grad)

    x = impl.ones(2, requires_grad=True) * 1
    pair = x, Reversed.apply(x)
    with pytest.raises(RuntimeError, match="returned by a Function"):
        (pair[changed].mul_(2) + pair[1]).sum().backward()


def test_a_change_that_only_mark_dirty_tells_of_is_counted():
    class Doubled(impl.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.numpy()[:] *= 2
            ctx.mark_dirty(x)
            return x

    y = impl.ones(1, requires_grad=True) * 1
    square = y * y
    Doubled.apply(y)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        square.backward()


def test_outputs_that_share_memory_cannot_be_changed():
    class Both(impl.autograd.Function):
        forward = staticmethod(lambda ctx, x: (doubled := x * 2, doubled[:1]))

    with pytest.raises(RuntimeError, match="returned by a Function"):
        Both.apply(impl.ones(2, requires_grad=True))[0].mul_(3)
