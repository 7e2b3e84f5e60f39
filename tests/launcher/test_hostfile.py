"""The syntax of `--hosts` and `--hostfile`."""

import pytest
from processes import run_shmemrun

from shmem.launcher.hostfile import parse_hosts, read_allocation, read_hostfile


def get_slots(hosts):
    return [(name, host.slots) for name, host in hosts.items()]


@pytest.mark.parametrize(
    "text",
    [
        "a:2\nb:1\n",
        "\ufeff# cluster\r\nA slots=2  # big\r\n\r\n\tb\tSLOTS = 1 max_slots=8",
        "a\nb:1:eth0\na\n",
        "a max-slots=2\nb cpu=1",
        "a : 2 ifhn=a-ib binding=none\nb:1 iface=ib0",
        "/* two\nlines */ \na count=2 sockets=1 cores=2 port=22 // big\nc\nb slots_max=1\n^c",
    ],
)
def test_hostfile_formats_are_parsed(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert get_slots(read_hostfile(tmp_path / "hosts")) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("node[08-10,3]:2", [("node08", 2), ("node09", 2), ("node10", 2), ("node3", 2)]),
        ("r[1-2]n[1,3],b", [(name, None) for name in ("r1n1", "r1n3", "r2n1", "r2n3", "b")]),
        ("[FE80::0:1]:4,2001:db8::1:4", [("fe80::1", 4), ("2001:db8::1:4", None)]),
        ("me@::2 slots=3,1:2:3:4:5:6:7:8", [("me@::2", 3), ("1:2:3:4:5:6:7:8", None)]),
        ("a:2 user=Me,b username=you", [("Me@a", 2), ("you@b", None)]),
    ],
)
def test_host_list_with_ranges_addresses_and_users_is_parsed(text, expected):
    assert get_slots(parse_hosts(text)) == expected


@pytest.mark.parametrize(
    "line",
    [
        *("a b", "a:x", "a slots=", "a:0", "-oProxyCommand=x", "a:2 slots=3", "a user=-x"),
        *("n[3-1]", "n[1-999999]", "n[1-", "1::2::3", "a port=2222", "a slots=3 max_slots=2"),
    ],
)
def test_hostfile_with_invalid_line_names_it(tmp_path, line):
    (tmp_path / "hosts").write_text(f"good\n{line}\n")
    with pytest.raises(ValueError, match="line 2"):
        read_hostfile(tmp_path / "hosts")


def test_slurm_allocation_gives_hosts_except_in_job_step(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-2],gpu7")
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "4(x2),3")
    assert get_slots(read_allocation()) == [("n1", 4), ("n2", 4), ("gpu7", 3)]
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert read_allocation() is None


def test_single_host_options_with_hosts_are_rejected(tmp_path):
    result = run_shmemrun("--hosts", "host0", "--trace", tmp_path / "trace", "true")
    assert result.returncode == 2 and "--trace works on one host only" in result.stderr
