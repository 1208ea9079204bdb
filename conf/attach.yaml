run_dir: null         # null: a new folder under runs/
steps: all            # 7, 0-3, 0-99:10, 100-, 0-:10 or 0,5,9
ranks: all
include: null         # globs on names, or re: and a regex
exclude: null
start_step: auto
histogram: true
sketch: 64            # 0 turns it off
bounds: null          # such as [-1,0,1]
merge: auto
list_names: false     # print what each probe would capture, and stop
msprobe_config: null
on_error: warn        # or raise
