"""Dynamic sizes. A call at other sizes than the example's gives PyTorch's result, or is an error."""

import numpy as np
import pytest
from helpers import assert_close
from torch_models import DYNAMIC, F, assert_as_in_pytorch, net, nn, sample, torch

import hlocall
from hlocall import HloCallError


def call(f, example, size):
    module, params, buffers = hlocall.from_torch(f, (sample(example, 3),), dynamic_shapes=({0: DYNAMIC},), check=False)
    return module(params, buffers, sample(size, 3))[0]


OTHER_PATHS = {
    "a threshold": (lambda x: x if x.shape[0] < 6 else -x, 4, 6),
    "an odd size": (lambda x: -x if x.shape[0] % 2 != 0 else x, 5, 6),
    "a batch of one": (lambda x: x if x.shape[0] == 1 else x - x.mean(0), 4, 1),
    "more than one": (lambda x: x.flip(1) if x.size(0) > 1 else x, 4, 1),
    "a derived size of one": (lambda x: x if x[::2].shape[0] == 1 else -x, 4, 2),
    "an empty batch": (lambda x: x.sum() if x.shape[0] else x.new_ones(()), 4, 0),
    "squeeze": (lambda x: x.squeeze().softmax(0), 4, 1),
    "a slice": (lambda x: x[:2].mean(0), 4, 1),
    "min": (lambda x: x / min(x.shape[0], 2), 4, 1),
    "max": (lambda x: x / max(x.shape[0], 2), 4, 1),
    "pooling": (lambda x: F.adaptive_avg_pool1d(x.T, 2), 8, 11),
}


@pytest.mark.parametrize("name", OTHER_PATHS)
def test_the_examples_path_is_not_taken_for_a_size_that_has_another(name):
    f, example, size = OTHER_PATHS[name]
    try:
        got = call(f, example, size)
    except HloCallError as error:
        assert "traced for sizes with" in str(error)
    else:
        assert_close(got, f(sample(size, 3)))


def expanded(x):
    positions = torch.arange(3)[None]
    if x.shape[0] != positions.shape[0]:
        positions = positions.expand(x.shape[0], -1)
    return x * positions.cumsum(1)


def test_a_test_for_a_batch_of_one_that_changes_nothing_does_not_bar_it():
    assert_close(call(expanded, 4, 1), expanded(sample(1, 3)))


def test_batch_and_length_may_be_dynamic_and_one():
    model = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
    assert_as_in_pytorch(model, sample(1, 7, 6), sample(3, 4, 6), dynamic_shapes=({0: DYNAMIC, 1: DYNAMIC},))


def test_the_limits_and_relations_of_named_sizes_hold_at_the_call():
    n = torch.export.Dim("n", max=8)
    shapes = {"x": [n], "more": {"y": {0: 2 * n}}}
    module, params, buffers = hlocall.from_torch(
        lambda x, **more: x.repeat(2) + more["y"], (sample(3),), {"y": sample(6)}, dynamic_shapes=shapes
    )
    assert_close(module(params, buffers, np.ones(5, "f"), y=np.ones(10, "f"))[0], np.full(10, 2))
    for sizes in (9, 18), (4, 9):
        with pytest.raises(HloCallError, match="traced for sizes with"):
            module(params, buffers, np.ones(sizes[0], "f"), y=np.ones(sizes[1], "f"))


@pytest.mark.parametrize("shapes", [{"y": {0: DYNAMIC}}, ({2: DYNAMIC},), ({0: DYNAMIC}, None), (DYNAMIC,)], ids=str)
def test_dynamic_shapes_that_do_not_fit_are_refused(shapes):
    with pytest.raises(HloCallError, match="dynamic_shapes"):
        hlocall.from_torch(net(torch.sin), (sample(3),), dynamic_shapes=shapes)
