"""Frozen plain data: layouts, transfers, collectives, findings and the record of a run."""
