#!/usr/bin/env bash
# Runs `snakemake --profile slurm ARGUMENTS` as a batch job, for sites that kill long processes on login nodes.
# `parapo submit ARGUMENTS` submits it with the account, partition and time limit in slurm/site.yaml.
#
# Near its time limit it requeues itself. The jobs that it submitted continue and record their own completion,
# and the next start waits for them, so no job runs twice.
#SBATCH --job-name=parapo-controller
#SBATCH --output=logs/controller-%j.log
#SBATCH --open-mode=append
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=1440
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
set -euo pipefail
parapo=("${PARAPO_PYTHON:-python}" -m parapo)

directory=.
previous_argument=
for argument in "$@"; do
  case $previous_argument in -d | --directory) directory=$argument ;; esac
  case $argument in --directory=*) directory=${argument#*=} ;; esac
  previous_argument=$argument
done
mkdir -p -- "$directory"

requeue_controller() {
  # Any signal that Snakemake can catch would make it cancel its jobs, or wait hours for them.
  kill -KILL "$child_pid" || true
  echo "Near the time limit: requeueing job $SLURM_JOB_ID."
  scontrol requeue "$SLURM_JOB_ID"
  sleep 120
  exit 1
}

# bash runs a trap only between commands or during `wait`.
run_interruptibly() {
  "$@" &
  child_pid=$!
  wait "$child_pid"
}

child_pid=
trap requeue_controller USR1
run_interruptibly "${parapo[@]}" recover --directory "$directory"
run_interruptibly "${parapo[@]}" run --profile slurm "$@"
