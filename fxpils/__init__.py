"""Turn a FEniCSx weak form into a trained neural operator, with no solution data."""
