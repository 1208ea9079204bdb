"""`distprobe verify`: finds damage, bad values and changes since a manifest."""
