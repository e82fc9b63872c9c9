"""A folder of volumes with labels: which files are its cases, what they hold, and what is said about them."""
