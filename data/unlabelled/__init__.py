"""Examples without targets: those whose labels are withheld, and a folder of further files."""
