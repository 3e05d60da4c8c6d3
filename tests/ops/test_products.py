import pytest
import torch

from rsfast.ops import kernels
from rsfast.ops.products import multiply
from tests.ops.conftest import on_kernels


@pytest.fixture(params=kernels.instruction_sets())
def _each_instruction_set(request, launches):
    yield from on_kernels(request.param, launches)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (3, 7, 129, 65), (2, 128, 300, 17)])
def test_products_of_any_strides(sizes):
    n, rows, depth, columns = sizes
    a, b = torch.randn(n, rows, depth), torch.randn(n, depth, columns)
    wide, exact = torch.randn(n, rows, columns + 3), a.double() @ b.double()
    for left, right in ((a, b), (a.mT.contiguous().mT, b.mT.contiguous().mT)):
        torch.testing.assert_close(multiply(left, right).double(), exact, rtol=0, atol=1e-4)
        expected, found = wide.double(), wide.clone()
        expected[..., :columns] = 0.5 * expected[..., :columns] - 2 * exact
        multiply(left, right, found[..., :columns], 0.5, -2)
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-4)
