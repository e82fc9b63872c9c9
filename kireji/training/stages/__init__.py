"""What comes before and after the loop: beginning, selecting the best, and ending."""
