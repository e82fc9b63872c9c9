"""Exports that run without Kireji, and the trial that every export passes before it is published."""
