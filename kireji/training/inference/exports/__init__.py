"""One file an export format, and the trial that each export passes before it is published."""
