"""The loss of each task, with metrics and calibration."""
