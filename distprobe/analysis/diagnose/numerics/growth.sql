-- The tensors that end far above their lowest level, each with its history in up to 48 points.
WITH levels AS (
    SELECT attempt, step, era, kind, name, slot, first_rank, seq, log_of(rms) AS level,
        ntile(48) OVER (PARTITION BY era, kind, name, slot, first_rank ORDER BY step) AS part
    FROM tensor_rows
    WHERE log_of(rms) IS NOT NULL AND n_nan = 0 AND is_float(dtype) AND (
        kind IN ('activation', 'param') OR is_loss(kind, name) AND min > 0
        OR kind = 'grad' AND sound
    )
), points AS (
    SELECT era, kind, name, slot, first_rank, min(step) AS step, min(attempt) AS attempt,
        min(seq) AS seq, median(level) AS level
    FROM levels GROUP BY era, kind, name, slot, first_rank, part
)
SELECT kind, name, slot, first_rank, list(step ORDER BY step) AS steps,
    list(attempt ORDER BY step) AS attempts, list(level ORDER BY step) AS levels
FROM points
GROUP BY era, kind, name, slot, first_rank
HAVING max(level) - min(level) > ln($factor)
ORDER BY era, kind != 'activation', place(kind, first_rank, min(seq));
