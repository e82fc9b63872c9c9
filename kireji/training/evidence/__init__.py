"""Goes beyond a split's mean score: a score for each example, intervals, tests and the worst cases."""
