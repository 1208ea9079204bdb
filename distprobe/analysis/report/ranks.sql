-- A cell for each kind, rank and column: the tensor in which the rank is furthest from its peers.
WITH own AS (
    SELECT kind, id, step, rank_column, rank, first_rank, call, s.seq, n_nan, n_inf,
        -- Pieces of one tensor are set against each other, but a term only against its own sum's.
        if(s.layout = 'global', NULL, shard) AS piece,
        log2(greatest(rms, 1e-300)) + 0 * rms AS level,
        -- A few elements of a tensor say nothing about the rank that holds them.
        s.layout = 'global' AND n_shards > 1 AND numel < 16 AS tiny
    FROM report_shards s
    JOIN report_tensors USING (kind, name, slot, first_rank) JOIN report_columns USING (kind, step)
), compared AS (
    SELECT *, if(tiny, 0, level - median(level) OVER peers) AS ratio, count(*) OVER peers AS n_peers
    FROM own WINDOW peers AS (PARTITION BY id, step, call, piece)
), cells AS (
    SELECT kind, rank, rank_column, min(first_rank) AS stage, max(n_peers) = 1 AS alone,
        arg_max({id: id, step: step, ratio: ratio}, abs(ratio)) AS far,
        min({step: step, seq: seq, id: id, flag: if(n_nan > 0, 2, 4)})
            FILTER (n_nan + n_inf > 0) AS broken
    FROM compared GROUP BY kind, rank, rank_column
), outvoted AS (
    SELECT kind, rank, rank_column, min({step: step, id: id}) AS odd
    FROM (
        SELECT kind, name, slot, first_rank, step, unnest(odd_ranks) AS rank
        FROM report_rows WHERE NOT replicas_agree
    )
    JOIN report_tensors USING (kind, name, slot, first_rank) JOIN report_columns USING (kind, step)
    GROUP BY kind, rank, rank_column
), batches AS (
    SELECT step, rank, any_value(dp_rank) AS dp_rank, sum(hash(name, slot, call, fingerprint)) AS batch
    FROM report_shards WHERE kind = 'input' GROUP BY step, rank
), copies AS (
    SELECT DISTINCT kind, rank, rank_column, true AS copied
    FROM (FROM batches QUALIFY count(DISTINCT dp_rank) OVER (PARTITION BY step, batch) > 1)
    JOIN (FROM report_columns WHERE kind = 'input') USING (step)
)
SELECT kind, rank, rank_column AS "column", far.ratio AS ratio,
    coalesce(broken.id, odd.id, far.id) AS tensor, coalesce(broken.step, odd.step, far.step) AS step,
    -- The bits are named in web/data.js. A collective spreads a NaN, so those that come later are told
    -- apart, within a pipeline stage: stages count `seq` separately.
    1 | coalesce(broken.flag, 0) | if(odd IS NULL, 0, 8) | if(copied, 256, 0) | if(alone, 512, 0) | if(
        [broken.step, broken.seq] > min([broken.step, broken.seq]) FILTER (broken IS NOT NULL)
            OVER (PARTITION BY kind, stage, rank_column) AND broken IS NOT NULL, 128, 0
    ) AS flags
FROM cells LEFT JOIN outvoted USING (kind, rank, rank_column) LEFT JOIN copies USING (kind, rank, rank_column)
