import pytest

from shmem.system.settings import describe_settings, load_settings, parse_size


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("512M", 2**29), ("1g", 2**30), ("1.5GiB", 3 * 2**29), (" 1 GB\r\n", 2**30), (4096, 4096)],
)
def test_parse_size_valid_text_returns_bytes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "G", "-1", "1.5", "1X", "nan", "9" * 5000, -1], ids=range(8))
def test_parse_size_invalid_text_raises(text):
    with pytest.raises(ValueError, match=r"size|bytes"):
        parse_size(text)


def test_settings_nonempty_variable_overrides_default(monkeypatch):
    monkeypatch.setenv("SHMEM_SYMMETRIC_SIZE", "")
    monkeypatch.setenv("SHMEM_TIMEOUT", "2.5s")
    assert (load_settings().symmetric_size, load_settings().timeout) == (2**30, 2.5)
    assert ("SHMEM_TIMEOUT", "2.5s", "none") in [row[:3] for row in describe_settings()]


@pytest.mark.parametrize(
    ("variable", "text"),
    [("SHMEM_SYMMETRIC_SIZE", "2T"), ("SHMEM_TIMEOUT", "nan"), ("SHMEM_BOOTSTRAP_TIMEOUT", "-1")],
)
def test_settings_invalid_value_error_names_variable(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=variable):
        load_settings()
