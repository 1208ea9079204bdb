"""The `operators` probe: a row for each torch operator, with its module and source line."""
