"""An agent as its worker holds it, and what its functions give for one run."""
