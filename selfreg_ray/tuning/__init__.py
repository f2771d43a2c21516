"""Ray Tune, Optuna and Ray Train. Only this package imports Ray."""
