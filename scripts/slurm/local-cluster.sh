#!/usr/bin/env bash
# A real Slurm of two nodes on this machine, for trying the batch scripts. As root:
#   local-cluster.sh start FOLDER
#   local-cluster.sh run FOLDER COMMAND ...    sbatch, squeue, scancel, bash, ...
#   local-cluster.sh stop FOLDER
# It has its own network, process, mount and host-name namespaces, and no route to the outside. Its
# configuration, key, state and logs are in FOLDER.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin

fail() {
  echo "local-cluster.sh: $*" >&2
  exit 2
}

if [ $# -lt 2 ]; then fail "usage: local-cluster.sh start|stop FOLDER, or run FOLDER COMMAND ..."; fi
[ "$(id -u)" = 0 ] || fail "only root can make the namespaces"
action=$1 folder=$(realpath -m -- "$2")
shift 2
inner=/run/cluster # FOLDER as the cluster sees it; the path of a socket must be short

# Sets $init to the cluster's first process. Its start time tells it from a later one of that number.
started() { cut -d' ' -f22 "/proc/$1/stat" 2>/dev/null; }
running() {
  local since
  [ -f "$folder/init" ] && read -r init since <"$folder/init" &&
    [ "$(started "$init")" = "$since" ] && [ -e "/proc/$init/ns/mnt" ]
}

inside() {
  SLURM_CONF=$inner/slurm.conf nsenter --target "$init" --net --pid --mount --uts \
    env --chdir="$PWD" -- "$@"
}

configure() {
  rm -rf "$folder/slurm-state"
  mkdir -p "$folder"/slurm-state/{head,node1,node2}
  (umask 077 && head -c 128 /dev/urandom >"$folder/munge.key")
  printf '%s\n' "127.0.0.1 localhost" "10.0.0.254 head" "10.0.0.1 node1" "10.0.0.2 node2" \
    >"$folder/hosts"
  cat >"$folder/slurm.conf" <<END
ClusterName=local
SlurmctldHost=head
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its credential has expired: two minutes by default.
AuthInfo=cred_expire=10
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation=$inner/slurm-state/head
SlurmdSpoolDir=$inner/slurm-state/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=$inner/slurmctld.log
SlurmdLogFile=$inner/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
MinJobAge=86400
NodeName=node[1-2] CPUs=$(nproc) RealMemory=$(awk '/^MemTotal/ {print int($2 / 2048)}' /proc/meminfo)
PartitionName=local Nodes=ALL Default=YES MaxTime=INFINITE State=UP
END
}

# The first process in the namespaces. When it ends, the kernel ends all the others.
serve() {
  hostname head
  mount -t tmpfs -o mode=755 tmpfs /run
  mkdir "$inner" /run/munge
  mount --bind "$folder" "$inner"
  mount --bind "$inner/hosts" /etc/hosts
  ip link set lo up
  ip link add name switch type bridge
  ip address add 10.0.0.254/24 dev switch
  ip link set switch up
  export SLURM_CONF=$inner/slurm.conf
  munged --force --key-file="$inner/munge.key" --log-file="$inner/munged.log" \
    --seed-file=/run/munge/seed
  slurmctld -c
  for n in 1 2; do
    ip netns add "node$n"
    ip link add name "port$n" type veth peer name eth0 netns "node$n"
    ip link set "port$n" master switch up
    ip -n "node$n" address add "10.0.0.$n/24" dev eth0
    ip -n "node$n" link set eth0 up
    ip -n "node$n" link set lo up
    nsenter --net="/run/netns/node$n" unshare --uts sh -c "hostname node$n && exec slurmd"
  done
  touch /run/ready
  while true; do sleep 3600 & wait; done
}

start() {
  for program in slurmctld slurmd munged ip unshare nsenter; do
    command -v "$program" >/dev/null ||
      fail "no $program: apt-get install --no-install-recommends slurm-wlm munge iproute2"
  done
  if running; then fail "a cluster is already running in $folder"; fi
  configure
  rm -f "$folder/init"
  setsid --fork unshare --net --pid --mount --uts --fork \
    bash "$(realpath "$0")" serve "$folder" </dev/null >"$folder/start.log" 2>&1
  for _ in $(seq 120); do
    sleep 0.5
    if running; then
      inside test -e /run/ready 2>/dev/null || continue
      [ "$(inside sinfo --noheader --states=idle --format=%D)" = 2 ] && return
    elif [ -s "$folder/start.log" ]; then
      break
    fi
  done
  stop
  cat "$folder/start.log" >&2
  fail "the cluster did not start; see the logs in $folder"
}

stop() {
  if running; then
    kill -KILL "$init"
    while running || grep -qs '^State:.[^Z]' "/proc/$init/status"; do sleep 0.1; done
  fi
  rm -f "$folder/init"
}

case $action in
  start) start ;;
  stop) stop ;;
  run)
    running || fail "no cluster is running in $folder"
    inside "$@"
    ;;
  serve)
    [ $$ = 1 ] || fail "serve is only for start to call"
    read -r init _ </proc/self/stat # still the machine's /proc, with the number that it knows us by
    echo "$init $(started "$init")" >"$folder/init"
    mount -t proc proc /proc
    serve
    ;;
  *) fail "$action is not start, run or stop" ;;
esac
