"""An objective says what a step minimises."""
