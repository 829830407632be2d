"""Everything that speaks to DOLFINx, UFL and gmsh."""
