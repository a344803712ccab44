"""Signature parsing and IPython glue."""
