"""Using trained weights: in scores, predictions, Python and exports."""
