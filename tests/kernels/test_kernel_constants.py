"""Globals, closure variables and module attributes of kernels: never stale, and bounded in cost."""

import collections
import types

import numpy as np
import pytest

import shmem
from shmem.compute import code_cache, runtime_scalars

pytestmark = pytest.mark.pes(1)
elementwise = shmem.kernel(elementwise=True)
Parameters = collections.namedtuple("Parameters", "scale offset")


def make_module(name, **attributes):
    module = types.ModuleType(name)
    vars(module).update(attributes)
    return module


def assert_result(kernel, expected):
    """Repeat the call until it takes the fast path, which must also detect the next rebinding."""
    for _ in range(4):
        assert kernel(np.ones(2)).tolist() == [expected] * 2


def test_kernel_nested_module_attribute_rebound_takes_effect():
    package = make_module("package", config=make_module("package.config", SCALE=2.0))
    kernel = elementwise(lambda x: x * package.config.SCALE)
    assert_result(kernel, 2)
    package.config.SCALE = 3.0
    assert_result(kernel, 3)
    package.config = make_module("package.config", SCALE=4.0)
    assert_result(kernel, 4)


def test_kernel_helper_default_or_code_replaced_takes_effect():
    def helper(x, scale=2.0):
        return x * scale

    kernel = elementwise(lambda x: helper(x))
    assert_result(kernel, 2)
    helper.__defaults__ = (3.0,)
    assert_result(kernel, 3)
    helper.__code__ = (lambda x, scale: x + scale).__code__
    assert_result(kernel, 4)


@pytest.mark.parametrize("decorator", ["njit", "signature", "jitable"])
def test_kernel_variable_of_numba_helper_rebound_takes_effect(decorator):
    import numba.extending

    decorators = {
        "njit": numba.njit,
        "signature": numba.njit("f8(f8)"),
        "jitable": numba.extending.register_jitable,
    }
    scale = 2.0
    helpers = make_module("helpers", multiply=decorators[decorator](lambda x: x * scale))
    kernel = elementwise(lambda x: helpers.multiply(x))
    assert_result(kernel, 2)
    scale = 3.0
    assert_result(kernel, 3)


def test_kernel_mutable_constant_raises_type_error():
    table, record = np.ones(1), np.ones(1, [("scale", "f8")])[0]
    module, parameters = make_module("module", TABLE=table), Parameters(table, 0)

    def helper(x, table=table):
        return x * table[0]

    for function in (
        lambda x: x * module.TABLE[0],
        lambda x: x * parameters.scale[0],
        lambda x: x * record["scale"],
        lambda x: helper(x),
    ):
        with pytest.raises(TypeError, match=r"uses the array .* from outside"):
            elementwise(function)(np.ones(1))


def test_kernel_constant_that_a_capture_protects_raises_type_error():
    table = np.ones(1)
    with shmem.capture():
        shmem.kernels.add(table, table, out=table)
        with pytest.raises(TypeError, match="uses the array 'table'"):
            elementwise(lambda x: x * table[0])(np.ones(1))


def test_kernel_unused_mutable_module_attribute_is_accepted():
    module = make_module("module", real=np.ones(1), SCALE=2.0)
    assert_result(elementwise(lambda x: x.real * module.SCALE), 2)


def test_kernel_global_defined_later_takes_effect():
    namespace = {"config": make_module("config")}
    kernel = elementwise(eval("lambda x: abs(x) * SCALE + config.OFFSET", namespace))
    for owner, name in ((namespace, "SCALE"), (vars(namespace["config"]), "OFFSET")):
        with pytest.raises(TypeError, match=name):
            kernel(np.ones(2))
        owner[name] = 2.0
    assert_result(kernel, 4)
    namespace["abs"] = lambda x: -x
    assert_result(kernel, 0)


def test_kernel_lazily_imported_global_is_resolved():
    namespace = {"__name__": "lazy_user"}
    exec("lazy import math\nlazy from math import pi\nf = lambda x: math.floor(pi) * x", namespace)
    assert_result(elementwise(namespace["f"]), 3)


def test_graph_variable_rebound_before_compilation_keeps_captured_value():
    scale, result = 2.0, np.zeros(2)
    kernel = elementwise(lambda x: x * scale)
    with shmem.capture() as graph:
        temporary = graph.temporary(2)
        shmem.copy(temporary, np.broadcast_to(1.0, 2))
        kernel(temporary, out=result)
        scale = 3.0
    graph.replay()
    assert result.tolist() == [2, 2]


def test_kernel_scalar_rebound_in_loop_stops_compiling():
    kernel = elementwise(lambda x: x * learning_rate)
    for step in range(100):
        if step == 10:
            initial_count = len(code_cache._results)
        learning_rate = 1 / (step + 1)
        assert_result(kernel, learning_rate)
    assert len(code_cache._results) == initial_count


def test_runtime_scalars_of_each_kind_reach_helpers(monkeypatch):
    monkeypatch.setattr(runtime_scalars, "_MAX_SPECIALIZATIONS", 0)
    config = make_module("config")

    def helper():
        return parameters.scale * 10 + parameters.offset

    @shmem.kernel
    def report(block, n_blocks, out):
        values = [step * index for index in range(2)]
        out[block, 0], out[block, 1], out[block, 2] = values[1], config.Z.imag, helper()
        if is_odd:
            out[block, 3] = single

    out = np.zeros((4, 1 << 15))  # large enough for the thread pool
    for step in range(4):
        is_odd, single, config.Z = step % 2 == 1, np.float32(step / 2), step * 1j
        parameters = Parameters(step + 0.5, -step)
        for _ in range(3):
            out[:, :4] = -1
            report(out, blocks=4)
            assert out[:, :4].tolist() == [[step, step, 9 * step + 5, single if is_odd else -1]] * 4
        if step == 0:
            initial_count = len(code_cache._results)
    assert len(code_cache._results) == initial_count


def test_runtime_scalars_in_graphs_and_streams_keep_call_time_values(monkeypatch):
    monkeypatch.setattr(runtime_scalars, "_MAX_SPECIALIZATIONS", 0)
    multiply = elementwise(lambda x: x * scale)

    @shmem.kernel
    def add(block, n_blocks, x):
        x += scale

    def issue(values, stream=None):
        nonlocal scale
        for scale in (2.0, 3.0):  # noqa: B007
            multiply(values, out=values, stream=stream)
            multiply(values, out=values, stream=stream)
            add(values, blocks=1, stream=stream)

    scale, inlined_count = 0.0, len(code_cache._inlined_names)
    for values in (np.ones(100_000), np.ones((6, 6))[::2, :4]):
        with shmem.capture() as graph:
            issue(values)
        scale = 100.0
        graph.replay()
        assert (values == 57).all()
        for _ in range(2):
            values[...] = 1
            with shmem.Stream() as stream:
                issue(values, stream)
            assert (values == 57).all()
        for _ in range(4):
            assert (multiply(values) == 57 * 3).all()
    assert len(code_cache._inlined_names) == inlined_count


def test_runtime_scalar_needed_at_compile_time_is_inlined(monkeypatch):
    monkeypatch.setattr(runtime_scalars, "_MAX_SPECIALIZATIONS", 0)
    kernel = elementwise(lambda x: (x, 5, 7.5)[index])
    for index in range(3):
        assert_result(kernel, (1, 5, 7.5)[index])


@pytest.mark.parametrize("max_specializations", [0, 8])
def test_repeater_variable_rebound_invalidates_entry(monkeypatch, max_specializations):
    monkeypatch.setattr(runtime_scalars, "_MAX_SPECIALIZATIONS", max_specializations)
    repeater, source = shmem.Repeater(), np.ones(2)

    @shmem.kernel(writes="out", boundscheck=False)
    def multiply(block, n_blocks, out, x):
        out[:] = x * scale

    for scale in (2.0, 3.0):
        assert repeater.repeat(source) is None
        for _ in range(2):  # the first call loads the fast path
            result = np.empty(2)
            repeater.remember((source,), result, multiply, [(-1, result), (0, source)], 1)
        assert repeater.repeat(source).tolist() == [scale] * 2


def test_runtime_scalar_in_communicating_kernel_compiles_once(monkeypatch):
    monkeypatch.setattr(runtime_scalars, "_MAX_SPECIALIZATIONS", 0)
    target, initial_count = shmem.zeros(1, np.int64), len(code_cache._results)

    @shmem.kernel
    def publish(block, n_blocks, target):
        shmem.p(target, step, 0)
        shmem.barrier_all()

    for step in range(3):
        publish(target)
        assert target[0] == step
    assert len(code_cache._results) == initial_count + 1
