#!/usr/bin/env bash
# `ray start` on three nodes, each with a network and a temporary folder of its own, and `drl submit`
# of the apex preset. Once it is learning, one node's cable is pulled. Needs root, and `drl` on the PATH.
#
#   benchmarks/namespaces.sh
set -euo pipefail

# All of it runs in new namespaces: no packet can leave, and every process ends with the script.
if [[ $$ != 1 ]]; then
    exec unshare --net --mount --pid --fork --kill-child --mount-proc "$0"
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mount -t tmpfs none /run
# `ray start` looks up its route to a public address, to learn its own; here it finds none, and warns.
ip link add switch type bridge
ip link set switch up

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 RAY_worker_niceness=0

# on NODE COMMAND...: /mnt is the node's own disk, which holds its home.
on() {
    # shellcheck disable=SC2016  # expanded on the node
    HOME=/mnt RAY_TMPDIR=/mnt ip netns exec "node$1" \
        bash -c 'mount --bind "$0" /mnt && cd && exec "$@"' "$scratch/$1" "${@:2}"
}

for node in 1 2 3; do
    mkdir "$scratch/$node"
    echo '{}' >"$scratch/$node/ray_bootstrap_config.yaml"  # or Ray asks for cloud metadata
    ip netns add "node$node"
    ip link add "cable$node" type veth peer name eth0 netns "node$node"
    ip link set "cable$node" master switch up
    ip -n "node$node" address add "10.77.0.$node/24" dev eth0
    ip -n "node$node" link set eth0 up
    ip -n "node$node" link set lo up
    if [[ $node == 1 ]]; then role=(--head --num-cpus=0); else role=(--address=10.77.0.1:6379 --num-cpus=2); fi
    on $node ray start "${role[@]}" --node-ip-address="10.77.0.$node" \
        --object-store-memory=200000000 >/dev/null
done

on 1 drl submit apex --games=pong --run_dir=runs/a --total_steps=12000 --wandb.mode=disabled \
    --workers.count=2 --workers.envs=4 --learner.batch_size=32 --learner.count=2 \
    --replay.shards=2 --replay.capacity=20000 --replay.min_steps=1000 \
    --checkpoint.period_minutes=0.1 &
job=$!
metrics=$scratch/1/runs/a/metrics.jsonl
until grep -qs td_loss "$metrics"; do
    kill -0 $job
    sleep 1
done
echo "Pulling the cable of node 2."
ip link set cable2 down
wait $job

tail -n 1 "$metrics" | grep -oE '"(global_step|updates|restarts/[a-z]+)": [0-9]+'
(cd "$scratch" && ls -d ./*/runs/a/checkpoints/* ./*/runs/a/replay/*)
