"""Local paths and object stores behind one type."""
