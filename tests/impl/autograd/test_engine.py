import gc
import threading
import weakref

import pytest

import impl


def leaf(*numbers):
    return impl.tensor([float(number) for number in numbers], requires_grad=True)


def test_gradients_add_up_and_never_share_memory():
    a, b, seed = leaf(1, 2), leaf(3, 4), impl.ones(2)
    for _ in range(2):
        (a + b).backward(seed)
    a.grad.zero_()
    assert (a.grad.tolist(), b.grad.tolist(), seed.tolist()) == ([0, 0], [2, 2], [1, 1])
    assert a.grad is a.grad


def test_a_node_waits_for_all_its_consumers():
    x = leaf(2)
    shared = x * x
    (shared * shared * shared + shared).backward()
    assert x.grad.item() == 6 * 2**5 + 2 * 2


def test_a_deep_graph_needs_no_recursion():
    x = y = leaf(1)
    for _ in range(20_000):
        y = y + 1
    y.backward()
    assert x.grad.item() == 1


def test_a_second_backward_needs_retain_graph():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()


@pytest.mark.parametrize(
    "alias", [lambda t: t, lambda t: t.detach(), lambda t: t[0], lambda t: t.view(2, 1).T]
)
def test_changing_a_saved_tensor_is_an_error(alias):
    x, factor = leaf(1, 2), impl.ones(2)
    y = (x * factor).sum()
    alias(factor).mul_(2)
    with pytest.raises(RuntimeError, match="mul saved for backward was modified"):
        y.backward()


def test_changing_a_tensor_that_was_not_saved_is_fine():
    x = leaf(1, 2)
    y = (x * impl.tensor([3.0, 4.0])).sum()
    with impl.no_grad():
        x += 1
    y.backward()
    assert x.grad.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda x: x, "^a leaf that requires grad"),
        (lambda x: x[1:], "a view of a leaf"),
        (lambda x: impl.no_grad()(impl.t)(x * 1), "made under no_grad"),
        (lambda x: (x * 1).expand(3, 2), "expanded"),
        (lambda x: x.long(), "cannot be stored"),
    ],
)
def test_an_in_place_call_that_cannot_be_right_changes_nothing(target, message):
    tensor = target(leaf(1, 2))
    before = tensor.tolist()
    with pytest.raises(RuntimeError, match=message):
        tensor.div_(2)
    assert tensor.tolist() == before


def test_a_graph_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        y = impl.nn.functional.relu(leaf(1) * 2)
        node = weakref.ref(y.grad_fn)
        del y
        assert node() is None
    finally:
        gc.enable()


def test_no_grad_nests_and_belongs_to_its_thread():
    x, seen = leaf(1), []
    with impl.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        with impl.enable_grad():
            seen.append((x * 2).requires_grad)
        seen.append((x * 2).requires_grad)
    assert seen == [True, True, False]
    assert not impl.no_grad()(lambda: x * 2)().requires_grad
    assert impl.is_grad_enabled()


def test_no_grad_decorates_a_generator_while_it_runs():
    @impl.no_grad
    def doubled(x):
        while True:
            yield x * 2

    results = doubled(leaf(1))
    assert not next(results).requires_grad
    assert impl.is_grad_enabled()


def test_new_data_for_a_gradient_reaches_the_optimiser():
    x = leaf(1)
    (x * 100).backward()
    x.grad.data = x.grad.data / 100
    impl.optim.SGD([x], lr=1).step()
    (x * 100).backward()
    assert (x.item(), x.grad.item()) == (0, 101)


def test_a_leaf_frozen_after_forward_gets_no_gradient():
    a, b = leaf(1), leaf(2)
    y = a * b
    a.requires_grad = False
    y.backward()
    assert (a.grad, b.grad.item()) == (None, 1)
