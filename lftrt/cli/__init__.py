"""The command-line interface. Each command is a module that defines its own arguments."""
