"""Examples that are decoded once and then read by memory map."""
