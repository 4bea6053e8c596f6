"""Run the command line in a fork of a process that has imported Snakemake, which saves 2 seconds per command."""

import multiprocessing
import os
import sys
import tempfile

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["snakemake.cli", "snakemake.persistence", "parapo.cli", "parapo.commands.snakemake"])


def run_forked_cli(arguments, directory, variables, timeout):
    """Run `parapo` with `arguments`, and return its exit code and its combined stdout and stderr."""
    with tempfile.NamedTemporaryFile("r") as output:
        process = _CONTEXT.Process(target=_run_cli, args=(arguments, directory, variables, output.name))
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            raise TimeoutError(f"parapo {' '.join(arguments)} did not end in {timeout} s:\n{output.read()}")
        return process.exitcode, output.read()


def _run_cli(arguments, directory, variables, output_path):
    from parapo.cli import main

    descriptor = os.open(output_path, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = ["parapo", *arguments]
    main()
