"""The default prior for vectors: Urbut, Wang, Carbonetto and Stephens's (2019) mixture."""
