"""Ray Tune, Ray Train and clusters. Only this package imports Ray."""
