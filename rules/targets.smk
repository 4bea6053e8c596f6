"""One target for each table, table row, example table and report, and for each entry of STAGE_TARGETS."""

for target in flow.graph.target_names:

    rule:
        name:
            target
        input:
            flow.get_target_input(target),
