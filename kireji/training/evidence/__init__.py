"""What a split's examples tell beyond its mean: a score for each, intervals, tests and the worst cases."""
