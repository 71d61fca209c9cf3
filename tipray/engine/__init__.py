"""The only code that imports Ray: start-up, shards over actors, sweeps and submission."""
