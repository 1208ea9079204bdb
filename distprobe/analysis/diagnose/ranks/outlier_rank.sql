-- Ranks on which a tensor stays far from what it is on their data-parallel peers.
WITH uneven AS (
    -- Losses vary more between batches than outputs do, and gradients more again.
    SELECT *, ln($factor) * CASE WHEN is_forward(kind) THEN 1 WHEN kind = 'logged' THEN 2 ELSE 3 END
        AS bar
    FROM tensor_rows
    WHERE layout = 'local' AND n_ranks >= 3 AND coalesce(dp_size, 3) >= 3 AND n_nan = 0
        AND is_float(dtype)
        AND (is_forward(kind) OR is_loss(kind, name) OR is_unreduced_grad(kind) AND sound)
        AND (kind = 'logged' OR numel >= 8 * n_ranks)
), suspects AS (
    -- The summary narrows the search, so that few tensors' shards are read.
    SELECT kind, name, slot, first_rank, any_value(bar) AS bar, min(seq) AS seq
    FROM uneven WHERE rank_rms_max > exp(bar) * rank_rms_min
    GROUP BY kind, name, slot, first_rank HAVING count(*) >= $steps
    QUALIFY row_number() OVER (
        PARTITION BY kind ORDER BY count(*) DESC, place(kind, first_rank, min(seq))
    ) <= 8
), sizes AS (
    SELECT step, kind, name, slot, first_rank, rank, min(dp_rank) AS dp_rank, avg(rms) AS rms
    FROM rank_rows SEMI JOIN suspects USING (kind, name, slot, first_rank)
    WHERE $has_shards AND n_nan = 0 GROUP BY step, kind, name, slot, first_rank, rank
    UNION ALL
    -- Without shards there are the highest rank, the lowest, and the rest together.
    SELECT step, kind, name, slot, first_rank, unnest([worst_rank, -1, -2]), NULL, unnest([
        rank_rms_max, rank_rms_min,
        sqrt(greatest(0, n_ranks * rms * rms - rank_rms_max ** 2 - rank_rms_min ** 2)
            / (n_ranks - 2))
    ])
    FROM uneven SEMI JOIN suspects USING (kind, name, slot, first_rank) WHERE NOT $has_shards
), seated AS (
    -- Tensor-parallel ranks hold different parts, so each is compared with its like.
    SELECT *, log_of(rms + 1e-300) AS level, row_number() OVER (
        PARTITION BY step, kind, name, slot, first_rank, coalesce(dp_rank, rank) ORDER BY rank
    ) AS seat
    FROM sizes SEMI JOIN uneven USING (step, kind, name, slot, first_rank)
), compared AS (
    SELECT *, median(level) OVER peers AS usual, level - usual AS gap,
        count(level) OVER peers >= 3 AND abs(gap) > greatest(bar, 4 * mad(level) OVER peers) AS far
    FROM seated JOIN suspects USING (kind, name, slot, first_rank)
    WINDOW peers AS (PARTITION BY step, kind, name, slot, first_rank, seat)
), lasting AS (
    SELECT *, count(*) OVER onward AS n_steps,
        sum(if(far, sign(gap), 0)) OVER onward * sign(gap) AS n_far
    FROM compared WHERE rank >= 0
    WINDOW onward AS (PARTITION BY kind, name, slot, first_rank, rank ORDER BY step DESC)
    QUALIFY far AND n_far >= greatest($steps, 0.8 * n_steps)
        -- It begins with two such steps in a row, not with one by chance.
        AND lag(far) OVER onward
), starts AS (
    FROM lasting
    QUALIFY row_number() OVER (PARTITION BY kind, name, slot, first_rank, rank ORDER BY step) = 1
)
SELECT attempt, step, kind, name, slot, first_rank, rank, rms, exp(usual) AS usual, n_steps, n_far
FROM starts JOIN captured_steps USING (step)
-- In the summary the worst rank has a row only while it is the worst.
WHERE $has_shards
    OR n_far >= 0.8 * (SELECT count(DISTINCT step) FROM uneven u WHERE u.step >= starts.step)
ORDER BY NOT is_forward(kind), step, place(kind, first_rank, seq), rank;
