-- Runs of steps whose inputs repeat earlier ones, in the same order.
WITH batches AS (
    SELECT step, name, slot, first_rank, if($has_shards, rank, NULL) AS rank,
        min(attempt) AS attempt, min(seq) AS seq, sum(hash(call, fingerprint)) AS content
    FROM rank_rows WHERE kind = 'input' AND numel > 1 AND fingerprint IS NOT NULL AND n_nan = 0
    GROUP BY ALL
), seen AS (
    SELECT *, lag(step) OVER same AS source, lag(attempt) OVER same AS source_attempt,
        row_number() OVER (PARTITION BY name, slot, first_rank, rank ORDER BY step) AS n
    FROM batches
    WINDOW same AS (PARTITION BY name, slot, first_rank, rank, content ORDER BY step)
), repeats AS (
    SELECT *, count(*) OVER (PARTITION BY name, slot, first_rank, rank) AS n_repeats,
        n - row_number() OVER (
            PARTITION BY name, slot, first_rank, rank, step - source ORDER BY step
        ) AS streak
    FROM seen WHERE source IS NOT NULL
), runs AS (
    SELECT name, slot, first_rank, rank, n_repeats, min(step) AS start, max(step) AS last_step,
        min(source) AS source_step, count(*) AS n_steps, min(attempt) AS attempt, min(seq) AS seq,
        arg_min(source_attempt < attempt, step) AS across_attempts
    FROM repeats
    GROUP BY name, slot, first_rank, rank, n_repeats, step - source, streak
    -- A batch that is kept for step after step is overfitted on purpose.
    HAVING n_steps >= $steps AND count(DISTINCT content) > 1
), reused AS (
    -- Reinforcement learning goes over each rollout a few times, and then collects a new one.
    SELECT name, slot, first_rank, rank
    FROM runs JOIN (
        SELECT name, slot, first_rank, rank, max(step) FILTER (source IS NULL) AS last_new,
            max(source) AS last_source
        FROM seen GROUP BY ALL
    ) USING (name, slot, first_rank, rank)
    WHERE NOT across_attempts AND last_new > last_step
        AND (last_source > last_step OR n_steps >= 2 * (start - source_step))
), ordered AS (
    -- A few batches that are shuffled will now and then fall in the same order.
    FROM (FROM runs ANTI JOIN reused USING (name, slot, first_rank))
    QUALIFY sum(n_steps) OVER (PARTITION BY name, slot, first_rank, rank) >= 0.75 * n_repeats
)
SELECT 'input' AS kind, name, slot, first_rank, start AS step, source_step, list(rank) AS ranks,
    max(last_step) AS last_step, max(n_steps) AS n_steps, min(attempt) AS attempt,
    bool_and(across_attempts) AS across_attempts
FROM ordered
GROUP BY name, slot, first_rank, start, source_step
ORDER BY start, first_rank, min(seq) LIMIT 1;
