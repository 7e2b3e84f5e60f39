import sys

from processes import ROOT, check_command


def test_soak_short_run_finds_no_problems():
    options = "--seed", 20, "--jobs", 12, "--parallel", 2, "--limit", 60
    result = check_command([sys.executable, ROOT / "scripts/soak.py", *options])
    assert result.stdout.startswith("12 jobs")
    assert result.stdout.endswith("hangs: 0, wrong results: 0, leftovers: 0\n")
