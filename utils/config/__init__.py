"""Options, their converters, and class names."""
