"""JAX's sharding errors, said again at the user's line, with a fix that was traced."""
