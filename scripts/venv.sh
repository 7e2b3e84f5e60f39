# Sourced by the other scripts. Sets $root to the checkout, and defines use_venv.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# A job starts many processes, and each would compile every module that it imports. With bytecode
# written on first use, pip need not compile the many that nothing imports.
unset PYTHONDONTWRITEBYTECODE
pip_install() { "$root/.venv/bin/python" -m pip install --quiet --no-compile "$@"; }

make_venv() {
    # pip checks this too, but by then the environment is bound to that Python.
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 15))' || {
        echo "shmem needs Python 3.15 or newer. Name one, as in: PYTHON=python3.15 $0" >&2
        exit 1
    }
    "${PYTHON:-python3}" -m venv "$1"
}

# use_venv [EXTRAS]: installs the checkout into $root/.venv, unless that is already done, and puts
# that environment first on PATH. $PYTHON names the interpreter that creates it.
use_venv() {
    local extras=${1:-} venv="$root/.venv" expected extra
    local stamp="$venv/installed${extras:+-$extras}"
    # The path is part of it because an editable install does not survive a move.
    expected=$(echo "$root" && cat "$root/pyproject.toml")
    if [[ ! -f $stamp || $(<"$stamp") != "$expected" ]]; then
        [[ -f $venv/installed && -x $venv/bin/python ]] || make_venv "$venv"
        echo "Installing shmem in $venv" >&2
        (cd "$root" && pip_install --editable ".${extras:+[$extras]}")
        for extra in "" "$extras" ${extras//,/ }; do
            echo "$expected" >"$venv/installed${extra:+-$extra}"
        done
    fi
    export PATH="$venv/bin:$PATH"
}
