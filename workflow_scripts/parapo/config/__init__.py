"""The configuration: `settings` for each stage, `schema` for the whole file, `load` to read one."""
