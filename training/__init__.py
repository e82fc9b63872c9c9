"""From an experiment to trained weights: tasks, the step, the loop, and what a run leaves behind."""

import common.moved  # noqa: F401  It answers for the paths that modules had in earlier releases.
