"""One module for each command, or group of commands. `cli/parser.py` lists them."""
