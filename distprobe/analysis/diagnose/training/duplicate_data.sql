-- Data-parallel ranks whose tensors of one $kind are equal, step after step.
WITH tensors AS (
    SELECT step, kind, name, slot, first_rank, rank, min(attempt) AS attempt, min(seq) AS seq,
        min(dp_rank) AS dp_rank, sum(hash(call, fingerprint)) AS content,
        bool_or(std > 0) AS has_detail, min(numel) AS numel
    FROM rank_rows
    WHERE kind = $kind AND layout = 'local' AND n_nan = 0
        -- Of outputs, the model's first will do: it follows from the batch.
        AND (kind = 'input' OR name = (
            SELECT arg_min(name, (step, first_rank, seq)) FROM tensor_rows WHERE kind = $kind
        ))
    GROUP BY step, kind, name, slot, first_rank, rank
), batches AS (
    SELECT *, sum(hash(slot, content)) OVER (PARTITION BY step, name, first_rank, rank) AS batch
    FROM tensors
), twins AS (
    SELECT step, kind, name, slot, first_rank, content, min(attempt) AS attempt, min(seq) AS seq,
        list(rank ORDER BY rank) AS ranks, min(batch) = max(batch) AS whole_batch,
        count(dp_rank) > 0 AS dp_known, min(numel) AS numel
    FROM batches WHERE has_detail
    GROUP BY step, kind, name, slot, first_rank, content
    HAVING count(DISTINCT coalesce(dp_rank, rank)) > 1
), numbered AS (
    SELECT step, row_number() OVER (ORDER BY step) AS n, count(*) OVER () AS n_captured
    FROM (SELECT DISTINCT step FROM tensors)
), streaks AS (
    SELECT *, n - row_number() OVER (
        PARTITION BY name, slot, first_rank, ranks, whole_batch ORDER BY step
    ) AS streak
    FROM twins JOIN numbered USING (step)
)
SELECT kind, name, slot, first_rank, ranks, whole_batch, min(step) AS step, min(attempt) AS attempt,
    count(*) AS n_steps, count(DISTINCT content) > 1 AS varies, bool_and(dp_known) AS dp_known
FROM streaks
GROUP BY kind, name, slot, first_rank, ranks, whole_batch, streak, n_captured
-- Ranks may share a mask or positions, but not a large argument that is new on every step.
HAVING n_steps >= least($steps, n_captured) AND IF(
    whole_batch, varies OR n_steps = n_captured,
    n_steps = n_captured AND n_steps >= 2 * $steps AND count(DISTINCT content) = n_steps
        AND min(numel) = max(numel) AND min(numel) >= 16
)
ORDER BY NOT whole_batch, NOT varies, min(step), first_rank, min(seq), ranks;
