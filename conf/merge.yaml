run_dir: runs/latest
