# Your cluster's settings. This is the only file to edit, and a change here reruns no finished job.
# `parapo plan` checks it against the scheduler.

# account: my-project
cpu_partition: cpu
gpu_partition: gpu
# cpu_qos: normal
# gpu_qos: normal

# gpu_type: a100            # as in --gpus=a100:4
# gpu_constraint: a100-80g  # as in sbatch -C
gpu_memory_gb: 80
gpu_tflops: 312             # peak in bfloat16, for estimates: 312 for an A100, 989 for an H100
cpus_per_gpu: 4

# The limits for one job's request, including its retries.
max_gpus: 4
max_memory_gb: 480
max_minutes: 1440

# The directory for work/, trained models and downloads. It must be shared by the login and compute nodes.
# scratch: /scratch/me/parapo
# Training an 8B model holds up to 225 GB of checkpoints, so 700 allows three concurrent runs.
checkpoint_budget_gb: 700
