#!/usr/bin/env bash
# Ray on the nodes of one allocation, running one job file. With tipray's environment active:
#
#   sbatch cluster/slurm.sbatch jobs/score-imagenet.yaml
#
# A job that is preempted is requeued, and resumes.
#SBATCH --job-name=tipray
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

job_file=${1:?expected a job file}
tipray submit "$job_file" --check

# The token travels in the environment, never on a command line that other users could list.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# This script runs on the first node. Slurm ends every step when the script exits.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=${nodes[0]}:6379
on_node() {
  srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$1" "${@:2}"
}
wait_for_nodes() {
  for _ in {1..60}; do
    if python -c '
import ray, sys
ray.init(sys.argv[1])
sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]))' "$address" "$1" 2>/dev/null
    then return; fi
    sleep 5
  done
  echo "fewer than $1 Ray nodes started" >&2
  exit 1
}

on_node "${nodes[0]}" ray start --block --head --port=6379 --dashboard-host=127.0.0.1 \
  --temp-dir="/tmp/ray-$SLURM_JOB_ID" &
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
  on_node "$node" ray start --block --address="$address" &
done
wait_for_nodes "${#nodes[@]}"

tipray submit "$job_file" --address http://127.0.0.1:8265
