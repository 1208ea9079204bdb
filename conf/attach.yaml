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
log_backward: false   # log the scalar that a script calls backward() on, as its loss
msprobe_config: null
on_error: warn        # or raise
tensors_budget: null  # bytes a rank for probe.NAME.tensors=true; null: 1GB
flight: 0             # keep this many steps in memory, and write only around a breakage
flight_after: 2       # steps written after it
flight_spike: 10.0    # a spike is this many times a tensor's recent highest rms
stop_on_nan: false    # end the job before the optimizer applies a non-finite gradient
