"""Weights from elsewhere: fetching, converting and fitting them."""
