"""The Ray connection, and the pool of warm worker groups that jobs share."""
