"""The stored formats and their upgrades; XDMF and pictures."""
