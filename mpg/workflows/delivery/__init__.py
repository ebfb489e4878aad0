"""Deliverables other than the classified copies: elevations, training sets and a merged cloud."""
