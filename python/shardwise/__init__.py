"""Shardwise's CPU collectives, as a backend of torch.distributed.

Importing the package registers the backend:

    import shardwise
    torch.distributed.init_process_group("shardwise")
"""

from ._backend import register

__all__ = ["register"]

register()
