-- One attempt's finite rows of one kind at one step.
SELECT attempt, step, kind, name, slot, first_rank, layout, n_ranks, numel, mean, l2, lr, eps,
    fingerprint, sketch
FROM summary
WHERE attempt = $attempt AND step = $step AND kind = $kind AND n_nan + n_inf = 0 AND l2 < 1e30
ORDER BY first_rank, seq;
