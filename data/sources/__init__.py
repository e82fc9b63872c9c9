"""One file a dataset, and the bases that they share."""
