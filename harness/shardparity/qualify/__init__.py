"""`shardparity qualify`: everything that a new machine is to run first, side by side."""
