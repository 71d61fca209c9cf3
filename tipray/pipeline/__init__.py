"""Resumable stages over shards: inference, box fitting and ranking."""
