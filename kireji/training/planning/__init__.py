"""Chooses settings from the data and the device, and turns a time budget into steps."""
