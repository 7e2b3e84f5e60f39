"""mpirun's options have mpirun's meaning, or are rejected with status 2."""

import os

import pytest
from processes import run_shmemrun

from shmem.launcher import binding, options
from shmem.system import linux


@pytest.fixture(autouse=True)
def host_file(tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text("a:2\nb:1\n")
    (tmp_path / "other").write_text("c\n")
    (tmp_path / "fours").write_text("a slots=4\nb slots=4\nc slots=4\n")
    (tmp_path / "limits").write_text("a slots=1 max_slots=1\nb max_slots=2\nc slots=1\n")
    (tmp_path / "app").write_text("# roles\n-H b -np 1 true\n\n-H a -np 2 true 'x y'\n")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def two_packages(tmp_path, monkeypatch):
    """Describe 2 packages of 2 cores. CPUs 2k and 2k + 1 are the threads of core k."""
    for cpu in range(8):
        files = {
            "topology/thread_siblings_list": f"{cpu & 6}-{cpu | 1}",
            "topology/physical_package_id": cpu // 4,
            f"node{cpu // 4}/cpulist": f"{cpu & 4}-{cpu | 3}",
            "cache/index0/level": 3,
            "cache/index0/shared_cpu_list": f"{cpu & 4}-{cpu | 3}",
        }
        for name, value in files.items():
            (path := tmp_path / f"cpu{cpu}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
    monkeypatch.setattr(binding, "_CPU_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(linux, "get_usable_cpus", lambda: list(range(8)))


def parse(arguments):
    return options.parse_arguments(arguments.split())


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("-hostfile hosts", "aab"),
        ("--machinefile=hosts", "aab"),
        ("-hosts a:2,b:1", "aab"),
        ("--host a -H b:1 -Ha", "aab"),
        ("-H a,b,c -n 5", "aabbc"),
        ("-H a,b:1 -n 4", "aaab"),
        ("-hostfile fours -np 6", "aaaabb"),
        ("-hostfile fours -host b", "bbbb"),
        ("-hostfile fours -np 6 --map-by node", "abcabc"),
        ("-hostfile hosts -bynode", "aba"),
        ("-hostfile fours -np 6 --map-by node --rank-by slot", "aabbcc"),
        ("-hostfile fours -np 5 --map-by slot:SPAN", "aabbc"),
        ("-H a,b -npernode 2", "aabb"),
        ("-H a,b -pernode", "ab"),
        ("-H a,b --map-by ppr:2:node --rank-by node", "abab"),
        ("-H a,b -ppn 2 -n 5", "aabba"),
        ("-f hosts -n 7", "aabaaba"),
        ("-hostfile limits -np 6 --map-by :OVERSUBSCRIBE", "abbccc"),
        ("-H localhost,a -nolocal -c 2", "aa"),
        ("-H a -n 1 true : -H b,c -n 2", "abc"),
        ("-H a:2,b:2 -n 1 true : -n 2", "aab"),
    ],
)
def test_parse_host_options_place_pes_as_mpirun_does(arguments, expected):
    _, programs = parse(f"{arguments} true -hostfile x")
    assert "".join(program.host for program in programs) == expected
    assert programs[-1].command == ["true", "-hostfile", "x"]


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("-n 2 --map-by node", "|"),
        ("-n 2 --map-by socket --bind-to none", "|"),
        ("-n 5 --bind-to core", "0|2|4|6|1"),
        ("-n 3 --map-by hwthread", "0|1|2"),
        ("-n 9 --map-by core", "||||||||"),
        ("-n 3 --map-by socket", "0123|4567|0123"),
        ("-n 3 -bind-to NUMA", "0123|4567|0123"),
        ("-n 3 --map-by core --bind-to l3cache", "0123|0123|4567"),
        ("-n 4 --map-by socket --bind-to core", "0|4|2|6"),
        ("-n 4 --map-by socket --bind-to core --rank-by core", "0|2|4|6"),
        ("--map-by ppr:2:package --bind-to core", "0|2|4|6"),
        ("-npersocket 1", "0123|4567"),
        ("-n 2 --map-by slot:PE=2", "02|46"),
        ("-n 2 -bind-to core:2", "02|46"),
        ("-n 2 -bind-to user:0+5,3", "05|3"),
        ("-n 2 --cpu-set 1,3", "2367|2367"),
        ("-n 2 --map-by pe-list=3,1:ordered", "6|2"),
        ("-n 2 --mca hwloc_base_binding_policy core", "0|2"),
    ],
)
def test_parse_binding_options_give_cpus(two_packages, arguments, expected):
    _, programs = parse(f"{arguments} true")
    assignment = programs[0].binding.assign_cpus(len(programs))
    assert "|".join("".join(map(str, cpus)) for cpus in assignment) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        "--map-by socket:PE=5",
        "--cpus-per-proc 5",
        "-bind-to user:9",
        "-bind-to l2cache",
        "-cpu-set 4",
    ],
)
def test_binding_beyond_the_hardware_raises(two_packages, arguments):
    with pytest.raises(ValueError, match="cannot"):
        parse(f"-n 2 {arguments} true")[1][0].binding.assign_cpus(2)


def test_parse_single_dash_options_equal_double_dash_options():
    job, programs = parse("-np 1 -tag-output -timeout 5 -wd / -xA=1 true : -n2 -m b -h")
    assert (job.tag_output, job.timeout) == (True, 5)
    assert [(each.wdir, each.variables) for each in programs] == [("/", {"A": "1"})] * 3
    assert programs[2].command[1:] == ["-m", "b", "-h"]


def test_parse_app_file_gives_its_programs():
    expected = [("b", ["true"]), ("a", ["true", "x y"]), ("a", ["true", "x y"])]
    assert [(each.host, each.command) for each in parse("--app app")[1]] == expected


def test_mpirun_script_runs_on_this_host_and_names_tuning_once():
    show = ["sh", "-c", "echo $RANK $A $B ${C-unset} $D $E"]
    arguments = f"""
        -H localhost:2,{os.uname().nodename} --mca btl self,vader -mca btl self,vader -iface eth0
        -genv A -1 -genv B=2 -x SURELY_UNSET --mca mca_base_env_list D=4;E=5 -np 1 -env C 3
    """
    result = run_shmemrun(*arguments.split(), *show, ":", "-np", 2, *show)
    expected = ["0 -1 2 3 4 5", "1 -1 2 unset 4 5", "2 -1 2 unset 4 5"]
    assert (result.returncode, sorted(result.stdout.splitlines())) == (0, expected)
    ignored = "--mca btl self,vader; -iface eth0; -x SURELY_UNSET (not set)"
    assert result.stderr == f"shmemrun: no effect here: {ignored}\n"


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("-n 2 -xterm 0 true", "unknown option -xterm"),
        ("-n 2 -mca btl", "-mca needs 2 values"),
        ("-n 2 --rankfile ranks true", "--rankfile is not supported"),
        ("-n 2 --map-by dist:span true", "cannot place PEs as --map-by dist:span asks"),
        ("-n 2 --map-by core:fast true", "cannot place"),
        ("-n 2 --bind-to gpu true", "cannot place"),
        ("-n 2 --rank-by numa true", "cannot place"),
        ("-n 2 -nolocal true", "leaves no host"),
        ("-n 4 -hostfile hosts true", "3 slots, too few for 4"),
        ("-n 2 -npernode 1 true", "1 slots, too few for 2"),
        ("-n 256 -nooversubscribe -H localhost:1 true", "too few"),
        ("-n 4 --oversubscribe -hostfile limits -H a,b true", "max_slots allow 3 PEs"),
        ("--host c --hostfile hosts true", "lack c"),
        ("--hostfile hosts --hostfile other true", "twice"),
        ("-n 1 -n 2 true", "twice"),
        ("-n 1 --bind-to none true : -n 1 --bind-to core true", "twice"),
        ("-n 1 --shutdown-timeout -1 true", "positive number"),
    ],
)
def test_parse_ambiguous_options_exit_with_status_2(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(arguments)
    assert message in capsys.readouterr().err.splitlines()[-1]
