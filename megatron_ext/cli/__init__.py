"""The command-line interface, which parses flags into frozen configs and runs the commands."""
