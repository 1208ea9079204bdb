"""The files of msprobe's gradient probe: written from a run, and read for a comparison."""
