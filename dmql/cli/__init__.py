"""The command line, the REPL, reports and the notebook magics."""
