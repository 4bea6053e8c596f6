# `snakemake --profile slurm`. Your account, partitions and limits go in site.yaml, beside this file.
__use_yte__: true
__definitions__:
  - import subprocess

executor: slurm
jobs: 50
# For the jobs that run on the submit host.
local-cores: 2
# Each retry requests more memory and time. A job that saves its progress at the time limit requeues itself,
# which uses no retry.
retries: 3
keep-going: true
# Network file systems can be slow to show a new file.
latency-wait: 120

# SLURM restarts a job that was preempted or lost its node, and Snakemake waits for it. If Snakemake submitted
# it again as well, two copies would write one output.
slurm-requeue: true
slurm-jobname-prefix: parapo
slurm-init-seconds-before-status-checks: 5
# sacct reports a finished job for longer than squeue does, but needs an accounting database.
slurm-status-command: '?"sacct" if "accounting_storage/slurmdbd" in subprocess.getoutput("scontrol show config") else "squeue"'
