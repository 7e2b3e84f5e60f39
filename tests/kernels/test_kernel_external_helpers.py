"""Helpers that Numba compiles separately from a kernel never make it silently stale."""

import types

import numpy as np
import pytest

import shmem

pytestmark = pytest.mark.pes(1)
elementwise = shmem.kernel(elementwise=True)

# Each source defines a helper that multiplies by `SCALE`, and a `function` that calls it.
SOURCES = {
    "overload": """
def helper(x): raise NotImplementedError
numba.extending.overload(helper)(lambda x: lambda x: x * SCALE)
def function(x): return helper(x)
""",
    "overload_method": """
name = f"scale_{id(globals())}"
numba.extending.overload_method(numba.types.Float, name)(lambda x: lambda x: x * SCALE)
exec(f"def function(x): return x.{name}()")
""",
    "vectorize": """
helper = numba.vectorize("f8(f8)")(lambda x: x * SCALE)
def function(x): return helper(x)
""",
    "jitclass": """
@numba.experimental.jitclass([])
class Helper:
    def __init__(self): pass
    def scale(self, x): return x * SCALE
def function(x): return Helper().scale(x)
""",
    "cfunc": """
helper = numba.cfunc("f8(f8)")(lambda x: x * SCALE)
def function(x): return helper(x)
""",
    "nested_njit": """
inner = numba.njit(lambda x: x * SCALE)
helper = numba.vectorize(lambda x: inner(x))
def function(x): return helper(x)
""",
}


def load_module(kind, scale, expression="SCALE"):
    import numba.experimental
    import numba.extending

    module = types.ModuleType("helpers")
    vars(module).update(numba=numba, SCALE=scale)
    exec(SOURCES[kind].replace("SCALE", expression), vars(module))
    return module


def assert_result(kernel, expected):
    """Repeat the call until it takes the fast path, which must also detect the next rebinding."""
    for _ in range(4):
        assert kernel(np.ones(2)).tolist() == [expected] * 2


@pytest.mark.parametrize("kind", SOURCES)
def test_external_helper_global_rebound_raises_until_restored(kind):
    module = load_module(kind, 2.0)
    kernel = elementwise(module.function)
    assert_result(kernel, 2)
    module.SCALE = 3.0
    for each in (kernel, kernel, elementwise(module.function)):
        with pytest.raises(TypeError, match="'SCALE' was rebound"):
            each(np.ones(2))
    module.SCALE = float("2")  # an equal value in another object
    assert_result(kernel, 2)


@pytest.mark.parametrize("kind", [kind for kind in SOURCES if kind != "cfunc"])
def test_external_helper_global_rebound_before_first_kernel_raises(kind):
    module = load_module(kind, 2.0)
    assert module.numba.njit(module.function)(1.0) == 2
    module.SCALE = 3.0
    with pytest.raises(TypeError, match="'SCALE' was rebound"):
        elementwise(module.function)(np.ones(2))


@pytest.mark.parametrize("kind", ["overload", "jitclass", "nested_njit"])
def test_external_helper_array_changed_in_place_raises_until_restored(kind):
    module = load_module(kind, np.array([0, 2.0]), "SCALE[int(x)]")
    kernel = elementwise(module.function)
    assert_result(kernel, 2)
    module.SCALE[1] = 3
    with pytest.raises(TypeError, match="changed after Numba compiled"):
        kernel(np.ones(2))
    module.SCALE[1] = 2
    assert_result(kernel, 2)


@pytest.mark.parametrize("kind", ["vectorize", "cfunc"])
def test_external_helper_array_changed_before_first_kernel_raises(kind):
    module = load_module(kind, np.zeros(2), "SCALE[int(x)]")
    module.SCALE[1] = 3
    with pytest.raises(TypeError, match=r"float64 array of shape \(2,\) was rebound or changed"):
        elementwise(module.function)(np.ones(2))


@pytest.mark.parametrize("kind", ["overload", "jitclass"])
def test_external_helper_redefined_with_same_name_gets_new_code(kind):
    for scale in (4.0, 5.0):
        assert_result(elementwise(load_module(kind, scale).function), scale)


def test_external_helper_global_corrected_after_failed_compilation_takes_effect():
    module = load_module("overload", object())
    kernel = elementwise(module.function)
    with pytest.raises(TypeError, match="cannot be compiled"):
        kernel(np.ones(2))
    module.SCALE = 3.0
    assert_result(kernel, 3)
