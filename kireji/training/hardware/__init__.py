"""Devices, hosts and the process itself."""
