"""What happens around a job, with no need of torch: naming its run, and merging it afterwards."""
