"""Meshes as users bring them: gmsh files, scripts and models, and XDMF."""
