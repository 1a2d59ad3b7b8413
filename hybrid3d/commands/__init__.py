"""These are the subcommands that only the command line uses; `cli.py` parses their arguments."""
