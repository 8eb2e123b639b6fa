"""From a spec's data files to shards of tokens, with every row counted."""
