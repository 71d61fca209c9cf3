"""Job files: tipray commands to run in order on a cluster, with the files that they need."""
