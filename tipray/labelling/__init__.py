"""What to label next, and the files that carry labels out and back."""
