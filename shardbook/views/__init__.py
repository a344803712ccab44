"""Turns the model into text, SVG, matplotlib figures and widgets."""
