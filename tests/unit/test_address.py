import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmem.bootstrap.address import parse_address


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("127.0.0.1:8998", "tcp://127.0.0.1:8998"),
        (" TCP://LocalHost:80\r\n", "tcp://localhost:80"),
        ("[0:0::1]:65535", "tcp://[::1]:65535"),
    ],
)
def test_parse_address_valid_text_is_normalized(text, expected):
    assert str(parse_address(text)) == expected


@pytest.mark.parametrize("text", ["", "a", "a:0", "a:65536", "udp://a:1", "::1:5", "1.2.3.999:5"])
def test_parse_address_invalid_text_raises(text):
    with pytest.raises(ValueError, match=r"address|port|host"):
        parse_address(text)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text() | st.builds("{}:{}".format, st.text("a1.-[]:/"), st.integers(0, 70000)))
def test_parse_address_any_text_raises_or_round_trips(text):
    try:
        address = parse_address(text)
    except ValueError:
        return
    assert parse_address(str(address)) == address
