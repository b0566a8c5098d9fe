#!/usr/bin/env bash
# From the checkout:  sbatch examples/slurm.sbatch configs/397b-pp8.yaml runs/397b
# An hour before the time limit the run saves, and the job ends and queues itself again. The warning must cover a step
# and two saves, since one may be under way: for the 397B's 5.6 TB, an hour is enough from 3.2 GB/s up.
# With a --time of an hour or less, lower --signal too.
# After a failure, such as a lost node, it queues itself again too. It gives up on a mistake in the config, and where
# the same iteration fails twice.
# --mem=0 takes all of a node's memory, through which a save goes. --exclusive alone gives only the default share.
#SBATCH --job-name=qwen35
#SBATCH --nodes=32
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@3600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
config=$1 output=$2

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR NODES=$SLURM_JOB_NUM_NODES

# One rank is enough, and torchrun itself must not get the signal: it would kill its ranks 30 seconds later.
trap 'pkill -USR1 -n -u "$UID" -f "python[0-9.]* -u -m mcore_qwen35 train"' USR1

mkdir -p "$output"
attempts=$output/.slurm-$SLURM_JOB_ID
logged() { tail -n 1 "$output/metrics.jsonl" 2>/dev/null | grep -oP '^\{"iteration": \K[0-9]+' || echo 0; }
fresh() { [[ $output/$1 -nt $attempts ]] && cat "$output/$1"; }
give_up() { echo "error: $1. See the log above." >&2; exit 1; }
# When this script's own node is lost, Slurm queues the job again by itself. That attempt then counts for nothing.
touch "$attempts"

srun --kill-on-bad-exit bash -c 'NODE_RANK=$SLURM_NODEID exec examples/multi_node.sh "$@"' _ "$config" "output.dir=$output" &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done

case $(fresh status) in
  finished) rm "$attempts"; exit 0 ;;
  resumable) exec scontrol requeue "$SLURM_JOB_ID" ;;
esac

failure=$(fresh failure.json)
grep -q '^  "kind": "refused"' <<<"$failure" && give_up "The run was refused"
# A mistake in the YAML itself leaves no record, since it may be about where the record would go.
[[ $failure || $(fresh status) ]] || { mcore-qwen35 check "$config" >/dev/null; (($? != 2)); } || give_up "The config was refused"
# A job that is killed outright leaves no record, and failed after the last iteration that it logged.
iteration=$(grep -oP '^  "iteration": \K[0-9]+' <<<"$failure" || echo $(($(logged) + 1)))
grep -qx "$iteration" "$attempts" && give_up "Iteration $iteration has failed twice"
echo "$iteration" >>"$attempts"
exec scontrol requeue "$SLURM_JOB_ID"
