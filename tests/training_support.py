"""Helpers for the tests of training."""

import multiprocessing
import os
import socket

import torch
from parapo.artifacts import files
from parapo.workflow import runner


def compute_target_logp(model, context_ids, target_ids):
    """Return the log-probability of `target_ids` after `context_ids`, from one unpadded forward pass."""
    with torch.no_grad():
        logps = model(torch.tensor([context_ids + target_ids])).logits[0, len(context_ids) - 1 : -1].log_softmax(-1)
    return logps[range(len(target_ids)), target_ids].sum().item()


def retrain_on_two_processes(project):
    """Delete the project's first trained model, and train it again with DDP.

    The two processes are forked with torchrun's environment variables, which saves importing torch three times.
    """
    task = project.build_task("train", gpus=2)
    files.remove_path(task.outputs[0])
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def train_as_rank(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="test")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        runner.execute_task(task)

    processes = [multiprocessing.get_context("fork").Process(target=train_as_rank, args=[rank]) for rank in range(2)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(timeout=240)
        assert [process.exitcode for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    files.remove_path(task.partial_directory)
