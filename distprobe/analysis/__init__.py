"""Reading runs: summary, diagnosis, comparison, report and export."""
