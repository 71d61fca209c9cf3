"""The public entry points: argument validation and delegation."""
