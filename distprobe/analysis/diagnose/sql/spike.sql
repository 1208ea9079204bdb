-- For each step, the first tensor that is far from its own recent history.
WITH tensors AS (
    SELECT *, phase(kind) IN (3, 4) AS backward,
        -- A faint gradient can grow a hundredfold, and still be of no account.
        NOT backward OR l2 >= 0.5 * max(l2) OVER (PARTITION BY step, kind) AS weighty
    FROM tensor_rows
    WHERE if(
        kind = 'logged', is_loss(kind, name) AND min > 0,
        is_float(dtype) AND numel >= 8 * if(layout = 'local', n_ranks, 1)
            AND (phase(kind) = 1 OR kind = 'param' OR backward AND sound)
    )
), levels AS (
    -- One rank among a thousand hardly moves the pooled rms, nor one element a large tensor's.
    SELECT attempt, step, era, kind, name, slot, first_rank, seq, layout, backward, weighty,
    unnest([
        {measure: 'rms', level: log_of(if(layout = 'local', rank_rms_max, rms))},
        {measure: 'abs_max', level: if(kind = 'activation', log_of(abs_max), NULL)},
        {measure: 'fall', level: if(kind = 'activation', -log_of(rank_rms_min + 1e-300), NULL)}
    ], recursive := true)
    FROM tensors
), history AS (
    SELECT *, count(*) OVER recent AS n, max(level) OVER recent AS high,
        median(level) OVER recent AS usual, level - high AS jump,
        max(level) OVER latest AS latest_high, min(level) OVER latest AS latest_low
    FROM levels WHERE level IS NOT NULL
    WINDOW own AS (PARTITION BY era, kind, name, slot, first_rank, measure ORDER BY step),
        recent AS (own ROWS BETWEEN 20 PRECEDING AND 1 PRECEDING),
        latest AS (own ROWS BETWEEN 6 PRECEDING AND 1 PRECEDING)
), judged AS (
    -- The less history there is, or the more it varies, the further a spike must be from it.
    SELECT *, jump > greatest(ln($factor) * if(n < 5, 2, 1), 2 * (high - usual))
        -- A loss that has been falling fast is held against its last few values.
        OR n > 6 AND jump > 0
            AND level - latest_high > greatest(2 * ln($factor), latest_high - latest_low) AS far,
        avg(far::INTEGER) OVER alike >= 0.25 AND bool_or(far AND weighty) OVER alike AS widespread
    FROM history WHERE n >= 3
    WINDOW alike AS (PARTITION BY step, kind, measure)
), spikes AS (
    -- One gradient, one weight or one element is noisier than an output, or than many gradients.
    FROM judged WHERE far AND (
        weighty AND jump > ln($lone_factor)
        OR measure = 'rms' AND kind != 'param' AND (NOT backward OR widespread)
    )
)
SELECT step, count(DISTINCT (kind, name, slot, first_rank)) AS n_tensors, max(jump) AS top_jump,
    (SELECT count(*) FROM captured_steps c WHERE c.step < spikes.step) AS n_before,
    unnest(arg_min({
        attempt: attempt, kind: kind, name: name, slot: slot, first_rank: first_rank,
        layout: layout, measure: measure, level: level, high: high, usual: usual, n: n
    }, (place(kind, first_rank, seq), measure != 'rms')))
FROM spikes GROUP BY step ORDER BY step;
