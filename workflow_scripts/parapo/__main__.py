"""`python -m parapo`. Its `job` command, which Snakemake runs, bypasses the CLI so that it starts quickly."""

import sys

if sys.argv[1:2] == ["job"]:
    from parapo.workflow.fork_client import delegate_job

    delegate_job(sys.argv[2:])

    from parapo.workflow.runner import run_command_line

    run_command_line(sys.argv[2:])
else:
    from parapo.cli import main

    main()
