"""Probes of frozen features: the head that training starts from, and the scores that judge an encoder."""
