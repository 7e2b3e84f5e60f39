#!/usr/bin/env bash
# Installs the checkout into .venv, writes golden files and runs the graph demo, starting each PE
# with a command line of its own.
set -euo pipefail
source "$(dirname "$0")/venv.sh"

usage="usage: $0 [-pes N] [-ipport tcp://IP:PORT] [-gnpus N] [-fpe PE] [-fnpu CPU] [-type TYPE] [-loops N]

  -pes     the number of PEs (default: 2)
  -ipport  where the PEs meet (default: a free port on 127.0.0.1)
  -gnpus   the number of CPUs that the PEs share (default: one per PE, as far as they go)
  -fpe     the first PE to start (default: 0); start the earlier ones and write the golden
           files yourself
  -fnpu    the first CPU (default: 0)
  -type    int, int32_t, float, float16_t, bfloat16_t or a NumPy name (default: int)
  -loops   replays per case (default: 10)"

refuse() {
    printf '%s\n\n%s: error: %s\n' "$usage" "$0" "$1" >&2
    exit 2
}

declare -A option=([pes]=2 [ipport]= [gnpus]= [fpe]=0 [fnpu]=0 [type]=int [loops]=10)
while (($#)); do
    name=${1#-} && name=${name#-}
    case $1 in -h | -help | --help) echo "$usage" && exit ;; esac
    [[ $1 == -* && $name =~ ^(pes|ipport|gnpus|fpe|fnpu|type|loops)$ ]] || refuse "unknown option $1"
    (($# >= 2)) || refuse "$1 needs a value"
    option[$name]=$2
    shift 2
done
option[gnpus]=${option[gnpus]:-${option[pes]}}
for name in pes gnpus fpe fnpu loops; do
    [[ ${option[$name]} =~ ^[0-9]{1,9}$ ]] || refuse "-$name needs a number, got '${option[$name]}'"
    option[$name]=$((10#${option[$name]}))
done
pes=${option[pes]} first_pe=${option[fpe]} ipport=${option[ipport]}
((pes && option[gnpus] && option[loops])) || refuse "-pes, -gnpus and -loops must be at least 1"
((first_pe < pes)) || refuse "-fpe must be less than -pes"
[[ $first_pe == 0 || -n $ipport ]] || refuse "-fpe needs the -ipport of the earlier PEs"

use_venv
if ((first_pe == 0)); then
    shmem-demo golden --pes "$pes" --dtype "${option[type]}" --out "$root/golden"
fi
if [[ -z $ipport ]]; then
    ipport=tcp://127.0.0.1:$(python -c \
        'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
fi

running=() # process ids, indexed by PE
end_running() {
    if ((${#running[@]})); then
        { kill "${running[@]}" || true; wait; } 2>/dev/null
    fi
}
# Background commands of a script ignore Ctrl-C, so it is passed on from here.
trap end_running EXIT
trap 'exit 130' INT
trap 'exit 143' TERM
trap 'exit 129' HUP

for ((pe = first_pe; pe < pes; pe++)); do
    shmem-demo graph "$pes" "$pe" "$ipport" "${option[gnpus]}" "$first_pe" "${option[fnpu]}" \
        "${option[type]}" "${option[loops]}" --golden "$root/golden" &
    running[pe]=$!
done

# Polled, because `wait -n` can miss a process that has already ended. The first failure ends the
# job: the other PEs may be waiting for one that never joined.
while ((${#running[@]})); do
    sleep 0.1
    for pe in "${!running[@]}"; do
        kill -0 "${running[pe]}" 2>/dev/null && continue
        status=0
        wait "${running[pe]}" || status=$?
        unset "running[pe]"
        if ((status)); then
            echo "$0: pe $pe exited with status $status" >&2
            exit "$status"
        fi
    done
done
