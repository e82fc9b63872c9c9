"""Reads runs from their files alone, and lays them side by side."""
