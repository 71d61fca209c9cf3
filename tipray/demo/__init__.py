"""An end-to-end example on handwritten digits, which needs no download."""
