"""A changed program, planned again: behind What if and the fixes that findings offer."""
