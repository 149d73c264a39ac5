"""`drod fleet local`: a simulated run's data and settings, on real processes over loopback."""
