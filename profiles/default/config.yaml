# Snakemake applies this to every run, with or without --profile.

# Not `code` or `software-env`: a new pin must not rerun GPU jobs. A stage's version triggers those reruns.
rerun-triggers: [mtime, params, input]
# Outputs are written atomically, and an interrupted stage resumes.
rerun-incomplete: true
