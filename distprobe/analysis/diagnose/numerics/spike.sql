-- For each step, the first tensor that is far from its own recent history.
WITH tensors AS NOT MATERIALIZED (
    SELECT *, is_grad(kind) OR kind = 'update' AS backward FROM tensor_rows
    WHERE if(
        kind = 'logged', is_loss(kind, name) AND min > 0,
        is_float(dtype) AND numel >= 8 * if(layout = 'local', n_ranks, 1)
            AND (is_forward(kind) OR kind = 'param' OR backward AND sound)
    )
), series AS MATERIALIZED (
    -- Numbered, since a long run's rows sort far faster by a number than by their names.
    SELECT *, row_number() OVER ()::INTEGER AS id
    FROM (SELECT DISTINCT era, kind, name, slot, first_rank FROM tensors)
), levels AS (
    -- One rank among a thousand hardly moves the pooled rms, nor one element a large tensor's.
    SELECT id, step, seq, layout = 'local' AS is_local, l2, unnest([1, 2, 3]) AS way, unnest([
        -- An update follows the learning rate, which a schedule may raise at once.
        log_of(if(layout = 'local', rank_rms_max, rms)) - if(kind = 'update', log_of(lr), 0),
        if(kind = 'activation', log_of(abs_max), NULL),
        if(kind = 'activation', -log_of(rank_rms_min + 1e-300), NULL)
    ]) AS level
    FROM tensors JOIN series USING (era, kind, name, slot, first_rank)
), numbered AS MATERIALIZED (
    SELECT *, row_number() OVER own AS turn, level - lag(level) OVER own AS rise,
        -- Where captured steps come in bursts, a tensor may have drifted far between two of them.
        step - lag(step) OVER own > 10 * (lag(step) OVER own - lag(step, 2) OVER own) AS after_gap
    FROM levels WHERE level IS NOT NULL WINDOW own AS (PARTITION BY id, way ORDER BY step)
), history AS (
    -- Only a value that is far above the one before it can be far above them all.
    SELECT id, way, step, seq, is_local, l2, level, count(*) AS n, max(past) AS high,
        median(past) AS usual, level - high AS jump,
        max(past) FILTER (turn - before <= 6) AS latest_high,
        min(past) FILTER (turn - before <= 6) AS latest_low
    FROM (SELECT id, way, turn AS before, level AS past FROM numbered) JOIN (
        SELECT *, unnest(range(turn - 20, turn)) AS before
        FROM numbered WHERE turn > 3 AND NOT after_gap AND rise >= greatest(0, ln($factor))
    ) USING (id, way, before)
    GROUP BY id, way, step, seq, is_local, l2, level
), alike AS (
    SELECT step, kind, way, count(*) AS n_alike FROM numbered JOIN series USING (id)
    WHERE turn > 3 GROUP BY ALL
), largest AS (
    SELECT step, kind, max(l2) AS largest FROM tensors GROUP BY ALL
), judged AS (
    SELECT *, ['rms', 'abs_max', 'fall'][way] AS measure, is_grad(kind) OR kind = 'update' AS backward,
        -- A faint gradient can grow a hundredfold, and still be of no account.
        NOT backward OR l2 >= 0.5 * largest AS weighty,
        count(*) OVER others >= 0.25 * n_alike AND bool_or(weighty) OVER others AS widespread
    FROM history JOIN series USING (id) JOIN alike USING (step, kind, way)
    JOIN largest USING (step, kind) JOIN (SELECT step, attempt FROM captured_steps) USING (step)
    -- The less history there is, or the more it varies, the further a spike must be from it.
    WHERE jump > greatest(ln($factor) * if(n < 5, 2, 1), 2 * (high - usual))
        -- A loss that has been falling fast is held against its last few values.
        OR n > 6 AND jump > 0
            AND level - latest_high > greatest(2 * ln($factor), latest_high - latest_low)
    WINDOW others AS (PARTITION BY step, kind, way)
), spikes AS (
    -- One gradient, one weight or one element is noisier than an output, or than many gradients.
    FROM judged WHERE weighty AND jump > ln($lone_factor)
        OR measure = 'rms' AND kind != 'param' AND (NOT backward OR widespread)
)
SELECT step, count(DISTINCT (kind, name, slot, first_rank)) AS n_tensors, max(jump) AS top_jump,
    (SELECT count(*) FROM captured_steps c WHERE c.step < spikes.step) AS n_before,
    unnest(arg_min({
        attempt: attempt, kind: kind, name: name, slot: slot, first_rank: first_rank,
        is_local: is_local, measure: measure, level: level, high: high, usual: usual, n: n
    }, (place(kind, first_rank, seq), measure != 'rms')))
FROM spikes GROUP BY step ORDER BY step;
