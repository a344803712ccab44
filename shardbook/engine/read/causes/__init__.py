"""Why the compiled program costs what it does, and the changes that are worth a trial."""
