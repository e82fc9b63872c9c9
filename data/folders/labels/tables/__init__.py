"""From the cells of a table to images and their labels."""
