"""DANN (Ganin et al., 2016), and what methods that adapt to unlabelled images share."""
