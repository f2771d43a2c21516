"""FixBi (Na et al., 2021): two networks that bridge the domains with fixed mixtures."""
