"""A task gives the loop its loss, metrics, pictures and predictions."""
