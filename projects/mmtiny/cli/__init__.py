"""The command line: argument parsing and printing. Each command calls its function in `mmtiny.apis`."""
