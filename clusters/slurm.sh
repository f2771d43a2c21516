#!/bin/bash
# One search on Slurm, with selfreg_ray installed in the Python 3.14 environment that you submit from:
#   sbatch slurm.sh SPEC STORAGE NAME
# A job that is requeued, or submitted again, resumes the run.
#SBATCH --job-name=selfreg
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=1
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail
spec=$1 storage=$2 name=$3

# Other users of the nodes can reach Ray's ports, but not this job's environment.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# This script runs on the first node. Ray ends with its step, so other jobs' Ray is left alone.
head=$SLURMD_NODENAME
port=$((20000 + SLURM_JOB_ID % 10000))
node=(--block --num-cpus="$SLURM_CPUS_PER_TASK")
step=(srun --overlap --cpus-per-task="$SLURM_CPUS_PER_TASK")
"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" \
  ray start --head --port="$port" --include-dashboard=false "${node[@]}" &
timeout 300 bash -c 'until ray health-check --address="$0"; do sleep 2; done' "$head:$port" 2> /dev/null
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
  "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$head" \
    ray start --address="$head:$port" "${node[@]}" &
fi

# The search uses GPUs only if it sees some, so wait for all the nodes.
timeout 300 python - "$head:$port" "$SLURM_JOB_NUM_NODES" <<'WAIT'
import sys, time, ray
ray.init(address=sys.argv[1])
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
WAIT

if selfreg status "$storage/$name" > /dev/null 2>&1; then
  selfreg resume "$storage/$name" --address "$head:$port"
else
  selfreg search "$spec" --storage "$storage" --name "$name" --address "$head:$port"
fi
