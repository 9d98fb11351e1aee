"""The command-line interface. Commands parse options, call the library and print."""
