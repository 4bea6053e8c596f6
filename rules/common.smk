"""The directives that all stages share. For each stage `x`, this file defines a template `_x` that rule `x` inherits.

A rule adds its named inputs and outputs. Each input's comment names the rules that write it, and an input is empty for
a job that does not need it. The path patterns and the other properties are in parapo/workflow/stages/.
"""

from parapo.workflow.stages import STAGES

for stage in STAGES.values():

    rule:
        name:
            f"_{stage.name}"
        log:
            flow.get_log_pattern(stage),
        priority: stage.priority
        # A retry helps only with a cluster's failures. None keeps the profile's value.
        retries: 0 if stage.is_local else None
        threads: flow.get_threads(stage)
        resources:
            **flow.get_resources(stage),
        params:
            **flow.get_params(stage),
        conda:
            flow.get_environment_file(stage)
        shell:
            flow.command
