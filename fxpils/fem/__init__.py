"""Everything that speaks to DOLFINx, UFL and gmsh. It runs at set-up, never in a step."""
