"""The networks, whose weights belong to no mesh."""
