"""How data depend on the unknowns θ: one file per likelihood."""
