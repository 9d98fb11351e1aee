"""The Python interface, on which every other frontend is built."""
