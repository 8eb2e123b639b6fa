"""Files → records → examples → shards → packs."""
