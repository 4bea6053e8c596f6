"""The implementations of the commands. `cli` imports each module only when its command is called."""
