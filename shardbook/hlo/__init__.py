"""Reads the compiler's text."""
