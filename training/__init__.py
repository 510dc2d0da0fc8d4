"""From labelled data to a calibrated model file, and the evidence on how well it does."""
