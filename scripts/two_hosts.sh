#!/usr/bin/env bash
# Runs a command where mpiexec (MPICH, Open MPI or Intel MPI) can reach host0, host1 and host2,
# or as many hosts as HOST_COUNT specifies.
#
#     scripts/two_hosts.sh shmemrun --hosts host0:2,host1:1 shmem-demo graph
#
# Each host is a network namespace with its own name and /dev/shm, joined by a bridge. All of it
# lies in private namespaces, which go with the command however it ends. Fails if the hosts sent
# fewer than MIN_LINK_BYTES (default 1), and exits with 77 without the rights.
set -euo pipefail
script=$(realpath "$0")

if [[ ${1-} == -[xq] ]]; then  # mpiexec calls this script as it would call ssh
    while [[ $1 == -[xq] ]]; do shift; done
    host=$1
    shift
    exec ip netns exec "$host" unshare --mount --uts --ipc \
        sh -c "hostname $host && mount -t tmpfs tmpfs /dev/shm && $*"
fi

if [[ ${1-} != --inside ]]; then
    private=(unshare --mount --net --pid --fork --kill-child --mount-proc)
    if ! "${private[@]}" ip link add v0 type bridge; then
        echo "two_hosts.sh: needs ip, unshare and the right to make namespaces" >&2
        exit 77
    fi
    exec "${private[@]}" "$script" --inside "$@"
fi
shift

mount -t tmpfs tmpfs /run
ip link set lo up
ip link add v0 type bridge
ip address add 10.0.0.254/24 dev v0
ip link set v0 up
printf '127.0.0.1 localhost\n10.0.0.254 %s\n' "$(hostname)" >/run/hosts
for ((index = 0; index < ${HOST_COUNT:-3}; index++)); do
    host=host$index address=10.0.0.$((index + 1))
    echo "$address $host" >>/run/hosts
    ip netns add $host
    ip link add $host type veth peer name v0 netns $host
    ip link set $host master v0 up
    ip -n $host address add $address/24 dev v0
    ip -n $host link set v0 up
    ip -n $host link set lo up
done
mount --bind /run/hosts /etc/hosts

export HYDRA_LAUNCHER=ssh HYDRA_LAUNCHER_EXEC=$script HYDRA_IFACE=v0
export I_MPI_HYDRA_BOOTSTRAP=ssh I_MPI_HYDRA_BOOTSTRAP_EXEC=$script I_MPI_HYDRA_IFACE=v0
export PRTE_MCA_plm_ssh_agent="$script -x" PRTE_MCA_plm_ssh_no_tree_spawn=1
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export TMPDIR=/run  # Open MPI names its files by pid, and pids repeat here
# Left alone, UCX sees that the hosts share a kernel and bypasses the link. Its System V transport
# stops at the edge of an IPC namespace, so it serves within a host only.
export UCX_TLS=tcp,self,sysv UCX_NET_DEVICES=v0

"$@"

sent=$(awk '/host[0-9]:/ { total += $2 } END { printf "%.0f", total }' /proc/net/dev)
echo "two_hosts.sh: the hosts sent $sent bytes" >&2
((sent >= ${MIN_LINK_BYTES:-1}))
