"""The public functions and classes, which join the engine to the views."""
