"""xLearn's Python interface, which `ffmcli.xlearn` exports."""
