"""Finds a program's best layout: ranks many by its outline, and compiles the best few."""
