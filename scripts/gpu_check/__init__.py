"""Checks Shardwise on a GPU machine that has no network, in stages that resume."""
