"""Many runs: sweeps over grids of settings, and the tables and figures that compare them."""
