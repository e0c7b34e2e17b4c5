"""Models divided into shards, each of which is a range of consecutive layers."""
