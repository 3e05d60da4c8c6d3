from tests.ops.conftest import (  # noqa: F401
    _no_tf32,
    always_kernels,
    any_device,
    device,
    launches,
    native_device,
)
