"""One module for each command of cli.py, with a `run(args)` that returns the exit status."""
