import fcntl
import os
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from processes import check_command

from shmem.kernels import golden
from shmem.kernels.demos.cli import main


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("int", np.int32),
        ("int32_t", np.int32),
        ("float", np.float32),
        ("float16_t", np.float16),
        ("bfloat16_t", ml_dtypes.bfloat16),
        ("bfloat16", ml_dtypes.bfloat16),
        ("double", np.float64),
        (" UInt8 ", np.uint8),
    ],
)
def test_parse_dtype_c_or_numpy_name_returns_dtype(name, dtype):
    assert golden.parse_dtype(name) == dtype


@pytest.mark.parametrize("name", ["", "object", "str", "datetime64", ">i4", "i4,i4", "quad"])
def test_parse_dtype_unknown_name_raises_value_error(name):
    with pytest.raises(ValueError, match="unknown data type"):
        golden.parse_dtype(name)


@pytest.mark.parametrize("name", ["int", "int8", "uint64", "float16_t", "bfloat16_t", "float64"])
def test_golden_command_each_dtype_writes_documented_layout(tmp_path, name):
    arguments = ["--pes", "3", "--dtype", name, "--out", str(tmp_path), "--lengths", "50,7", "1"]
    assert main(["golden", *arguments]) == 0
    dtype = golden.parse_dtype(name)
    for length in (50, 7, 1):
        directory = tmp_path / f"allgather_{length}_3"
        inputs = [(directory / f"input_gm_{pe}.bin").read_bytes() for pe in range(3)]
        assert [len(data) for data in inputs] == [length * dtype.itemsize] * 3
        assert (directory / "golden.bin").read_bytes() == b"".join(inputs)
        assert length == 1 or len(set(inputs)) == 3
    x, y, total = (
        np.fromfile(tmp_path / "add" / f"{stem}.bin", np.float32)
        for stem in ("input_x", "input_y", "golden")
    )
    assert x.size == 8 * 9 * 4096
    assert np.array_equal(x + y, total)


def test_generate_same_seed_overwrites_with_same_values(tmp_path):
    def generate_bytes(seed, dtype=np.int32):
        golden.generate(tmp_path, 2, dtype, [20], seed)
        return (tmp_path / "allgather_20_2/golden.bin").read_bytes()

    assert len(generate_bytes(1, np.int64)) == 320
    assert len(generate_bytes(1)) == 160
    assert generate_bytes(1) == generate_bytes(1) != generate_bytes(2)
    assert generate_bytes(None) != generate_bytes(None)


def test_golden_command_with_defaults_does_not_import_numba(tmp_path):
    program = (
        "import sys; from shmem.kernels.demos.cli import main; main(['golden', '--pes', '2']);"
        "assert 'numba' not in sys.modules and 'llvmlite' not in sys.modules"
    )
    check_command([sys.executable, "-c", program], cwd=tmp_path)
    for length in (262144, 524288):
        assert (tmp_path / f"golden/allgather_{length}_2/golden.bin").stat().st_size == 8 * length


@pytest.mark.parametrize(
    ("create_file", "reason"),
    [
        (lambda path: None, "is missing"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.mkdir(), "is a directory"),
        (os.mkfifo, "is not a regular file"),
        (lambda path: path.write_bytes(bytes(39)), "is too short (39 bytes)"),
        (lambda path: path.write_bytes(bytes(41)), "is too long (41 bytes)"),
        (
            lambda path: path.write_bytes(bytes(20)),
            "is too short (20 bytes, as if written with a 2-byte data type)",
        ),
    ],
)
def test_read_file_invalid_file_reports_expected_size(tmp_path, create_file, reason):
    path = tmp_path / "data.bin"
    create_file(path)
    with pytest.raises(golden.GoldenFileError) as error:
        golden.read_file(path, np.int32, 10)
    assert str(error.value) == f"{path} {reason}: expected 40 bytes (10 x int32)"


@pytest.mark.parametrize("invalid_index", range(3))
def test_add_files_one_size_differs_reports_that_file(tmp_path, invalid_index):
    files = golden.AddFiles(tmp_path)
    for index, path in enumerate(files.paths):
        golden.write_file(path, np.ones(4 if index == invalid_index else 5, np.float32))
    with pytest.raises(
        golden.GoldenFileError, match=f"{files.paths[invalid_index].name} .* 20 bytes"
    ):
        files.read()


def test_write_file_at_offset_keeps_other_bytes(tmp_path):
    path = tmp_path / "new/directory/out.bin"
    values = np.arange(12).astype(ml_dtypes.bfloat16)
    golden.write_file(path, values[6:].reshape(2, 3), offset=12)
    golden.write_file(path, np.repeat(values[:6], 2)[::2])
    assert np.array_equal(golden.read_file(path, values.dtype, 12), values)
    with pytest.raises(ValueError, match="offset"):
        golden.write_file(path, values, offset=-1)


def test_write_file_locked_file_waits_for_lock(tmp_path):
    path = tmp_path / "out.bin"
    writer = threading.Thread(target=golden.write_file, args=(path, np.array([7], np.uint8)))
    with path.open("wb") as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)
        writer.start()
        writer.join(0.1)
        assert path.read_bytes() == b""
    writer.join(10)
    assert path.read_bytes() == b"\x07"
