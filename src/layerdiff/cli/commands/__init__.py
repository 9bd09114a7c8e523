"""One module for each command. Its function `command` is the command, and imports heavy things only when run."""
