"""Derives findings, moves and costs from a record."""
