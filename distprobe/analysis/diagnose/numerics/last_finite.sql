-- The last finite tensor that one rank computed before $seq, and the step captured before $step.
SELECT arg_max({kind: kind, name: name, slot: slot, abs_max: abs_max}, seq) AS before,
    (SELECT max(step) FROM captured_steps WHERE step < $step) AS previous_step
FROM rank_rows
WHERE step = $step AND first_rank = $first_rank AND seq < $seq AND n_nan + n_inf = 0
    AND (rank = $rank::INTEGER OR NOT $has_shards) AND abs_max IS NOT NULL
    AND NOT is_weight(kind)
    -- From the same part of the step. A logged value comes out of forward.
    AND phase(kind) = phase(if($kind = 'logged', 'activation', $kind));
