#!/usr/bin/env bash
# Trains on a Ray cluster of the job's nodes. Ten minutes before the time limit it saves and
# requeues itself, until the run is over. With `drl` on the PATH, from a shared file system:
#
#   sbatch cluster/slurm.sbatch apex --games=breakout
#
# The arguments are those of `drl train`. Flags before the script's name overrule the lines below.
#SBATCH --job-name=distributed-rl
#SBATCH --nodes=4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --no-kill
set -euo pipefail

# A token for this job alone. It is in the environment, and in no file, command line or log.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_TMPDIR=/tmp/drl-$SLURM_JOB_ID
unset RAY_ADDRESS

driver='' out_of_time=''
trap 'out_of_time=1; [[ -z $driver ]] || kill -TERM "$driver" || true' USR1
stop_ray() {
    jobs -pr | xargs -r kill 2>/dev/null || true
    wait
}
trap stop_ray EXIT

# Ray does not see Slurm's limit on cores, so each node is told its own.
port=6379
address=$(hostname):$port
ray start --head --block --port=$port --include-dashboard=false --num-cpus="$SLURM_CPUS_ON_NODE" &
head=$!
until ray health-check --address="$address" 2>/dev/null; do
    kill -0 "$head"
    sleep 1
done
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    # shellcheck disable=SC2016  # expanded on that node
    [[ $node == "$SLURMD_NODENAME" ]] || srun --nodes=1 --ntasks=1 --nodelist="$node" \
        bash -c 'exec ray start --block --address="$0" --num-cpus="$SLURM_CPUS_ON_NODE"' "$address" &
done

# The number of shards follows the nodes at the start, so give them two minutes.
timeout 120 python - "$address" "$SLURM_JOB_NUM_NODES" <<'PYTHON' || true
import sys, time, ray
ray.init(sys.argv[1], logging_level="ERROR")
while len(ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
PYTHON

status=143
if [[ -z $out_of_time ]]; then
    # A requeued job keeps its id, so it finds its run folder again.
    drl train --run_dir="runs/slurm-$SLURM_JOB_ID" "$@" --address="$address" &
    driver=$!
    # A signal cuts `wait` short, with 128 + its number, while the driver is still saving.
    while status=0; wait "$driver" || status=$?; ((status == 128 + $(kill -l USR1))); do :; done
fi
if [[ -n $out_of_time && $status == 143 ]]; then
    stop_ray  # first, or the job's next life could find the port taken
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
