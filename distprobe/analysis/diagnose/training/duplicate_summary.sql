-- Without shards: inputs whose rms changes from step to step, yet is the same on every rank.
SELECT kind, name, slot, first_rank, min(step) AS step, min(attempt) AS attempt,
    count(*) AS n_steps, [] AS ranks, true AS whole_batch, true AS varies, true AS dp_known
FROM (
    SELECT *, bool_and(rank_rms_min = rank_rms_max) OVER (PARTITION BY name, first_rank) AS alike
    FROM tensor_rows WHERE kind = 'input' AND layout = 'local'
        AND dp_size > 1 AND n_ranks >= dp_size
)
WHERE alike
GROUP BY kind, name, slot, first_rank
HAVING count(DISTINCT rms) >= $steps
ORDER BY first_rank, min(seq) LIMIT 1;
