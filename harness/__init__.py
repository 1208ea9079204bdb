"""What the tests and the scripts share: real ranks, and jobs with faults planted in them."""
