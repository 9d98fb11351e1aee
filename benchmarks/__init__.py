"""Synthetic workloads, and scripts that benchmark ffmcli against other tools."""
