"""The `stickylb` command."""
