-- The tensors whose replicas differ, at the first step where any of these $kinds do.
WITH odd AS (
    SELECT attempt, step, kind, name, slot, first_rank, seq, odd_ranks AS ranks, n_ranks, dp_size
    FROM tensor_rows
    -- The bits of a NaN mean nothing.
    WHERE list_contains($kinds, kind) AND NOT replicas_agree
        AND (sound OR NOT is_reduced_grad(kind))
)
SELECT *, (SELECT count(DISTINCT step) FROM odd) AS n_steps,
    (SELECT max(step) FROM tensor_rows l WHERE (l.kind, l.name) = (odd.kind, odd.name)
        AND l.step < odd.step AND replicas_agree) AS agreed_at
FROM odd
WHERE step = (SELECT min(step) FROM odd)
ORDER BY place(kind, first_rank, seq), name;
