"""Pure Linen modules, with no I/O and no mesh."""
