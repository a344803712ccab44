"""All that touches JAX."""
