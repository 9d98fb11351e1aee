"""Operating system services: files, threads, signals, and CPU and memory limits."""
