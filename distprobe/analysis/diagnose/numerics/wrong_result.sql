-- For each module or parameter with an error beyond its tolerance: the first such result.
WITH checks AS (
    SELECT attempt, step, rank, host, kind, name, slot, call, seq, first_rank, module_type, dtype,
        n_nan + n_inf AS n_bad, abs_max, error_ratio, worst_index, fingerprint,
        error_ratio > $ratio AS wrong
    FROM latest_shards WHERE kind = 'reference_error'
), unequal AS (
    -- Where all ranks had the same inputs, a rank is also off if its bits are not the majority's.
    -- That holds for kernels that give the other ranks the same bits each time.
    WITH by_rank AS (
        SELECT step, name, slot, rank, list_sort(list(DISTINCT fingerprint)) AS bits
        FROM checks WHERE list_contains($same_inputs::INTEGER[], attempt) GROUP BY ALL
    ), votes AS (
        SELECT *, count(*) OVER (PARTITION BY step, name, slot, bits) AS n,
            count(*) OVER (PARTITION BY step, name, slot) AS n_ranks
        FROM by_rank
    ), steady AS (
        SELECT name, slot FROM votes GROUP BY ALL
        HAVING 2 * count(DISTINCT rank) FILTER (len(bits) > 1) < count(DISTINCT rank)
    )
    SELECT step, name, slot, rank FROM votes SEMI JOIN steady USING (name, slot)
    WHERE 2 * n <= n_ranks AND name NOT IN (SELECT name FROM checks WHERE wrong)
), failures AS (
    FROM checks WHERE wrong UNION ALL FROM checks SEMI JOIN unequal USING (step, name, slot, rank)
), subjects AS (
    SELECT name, first_rank, min(step) AS step, list(DISTINCT step) AS steps,
        list(DISTINCT rank) AS ranks, list_sort(list(DISTINCT host)) AS hosts,
        list_sort(list(DISTINCT slot)) AS slots
    FROM failures GROUP BY ALL
), checked AS (
    SELECT name, first_rank, count(DISTINCT rank) AS n_ranks FROM checks GROUP BY ALL
)
SELECT * FROM failures
JOIN subjects USING (name, first_rank, step) JOIN checked USING (name, first_rank)
QUALIFY row_number() OVER (PARTITION BY name, first_rank ORDER BY seq, rank) = 1
ORDER BY step, first_rank, seq, name;
