"""The probe: logistic regression on the features of a frozen backbone."""
