"""Fields as pictures and as XDMF, with no need for FEniCSx."""
