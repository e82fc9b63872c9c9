"""From an experiment to trained weights: tasks, the step, the loop, and what a run leaves behind."""
