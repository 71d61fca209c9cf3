"""In-memory types: batches, pools, shards, outputs and class names."""
