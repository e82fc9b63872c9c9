"""Reports a run's progress and results: in the terminal, as pictures and to W&B."""
