"""The Ray connection, warm worker groups, and the queue that feeds them."""
