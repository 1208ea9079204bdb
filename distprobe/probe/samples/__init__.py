"""The `samples` probe: each sample's loss and number of labels, and its index in the data set."""
