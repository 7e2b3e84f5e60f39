import pytest
from processes import ROOT, check_command, make_launch_command

OUTPUTS = {
    "ring.py": "the token is 60 after 10 laps of 3 PEs",
    "jacobi.py": "as NumPy does alone",
    "work_queue.py": "2262 primes below 20000",
    "allgather_kernel.py": "gathered 3000 elements, 20 times",
}


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_example_prints_expected_output(name):
    assert OUTPUTS[name] in check_command(make_launch_command(3, ROOT / "examples" / name)).stdout


def test_readme_program_prints_expected_output(tmp_path):
    program = tmp_path / "program.py"
    program.write_text((ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0])
    lines = check_command(make_launch_command(4, program)).stdout.splitlines()
    assert sorted(lines) == [f"PE {pe}: sum 6.0, neighbour {(pe + 1) % 4}.0" for pe in range(4)]
