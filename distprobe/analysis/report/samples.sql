-- A cell for each loss, place in the batch and column: the sample with the highest loss, or the
-- first whose loss is not finite. If a loss has over $places places, a rank's samples share a row.
WITH batches AS NOT MATERIALIZED (
    SELECT id, step, rank, micro_batch, sample_losses, sample_labels, sample_indices
    FROM report_shards JOIN report_tensors USING (kind, name, slot, first_rank)
    WHERE kind = 'sample' AND len(sample_losses) > 0
), losses AS (
    SELECT id, sum(n) > $places AS by_rank, if(by_rank, count(DISTINCT rank), sum(n)) AS n_rows
    FROM (SELECT id, rank, max(len(sample_losses)) AS n FROM batches GROUP BY id, rank, micro_batch)
    GROUP BY id ORDER BY id LIMIT 8
), steps AS (
    SELECT id, step, (row_number() OVER (PARTITION BY id ORDER BY step) - 1) // ceil(
        count(*) OVER (PARTITION BY id)
        / least($columns, greatest(2, $cells // (SELECT sum(n_rows) FROM losses)))
    )::BIGINT AS "column"
    FROM (SELECT DISTINCT id, step FROM batches)
), columns AS (
    SELECT *, min(step) OVER own AS first, max(step) OVER own AS last
    FROM steps WINDOW own AS (PARTITION BY id, "column")
), samples AS (
    SELECT id, step, rank, micro_batch, generate_subscripts(sample_losses, 1) - 1 AS position,
        unnest(sample_losses) AS loss, unnest(sample_labels) AS labels, unnest(sample_indices) AS index
    FROM batches
), cells AS (
    SELECT id, by_rank, rank, if(by_rank, [], [micro_batch, position]) AS place, "column", first, last,
        arg_max(
            {loss: loss, step: step, micro_batch: micro_batch, position: position, labels: labels, index: index},
            (NOT isfinite(loss), if(isfinite(loss), loss::DOUBLE, -step), labels)
        ) AS worst
    FROM samples JOIN losses USING (id) JOIN columns USING (id, step) GROUP BY ALL
)
SELECT id, by_rank, rank, dense_rank() OVER (PARTITION BY id ORDER BY rank, place) - 1 AS "row",
    "column", first, last, unnest(worst),
    -- The bits are named in web/data.js.
    1 | if(isnan(worst.loss), 2, 0) | if(isinf(worst.loss), 4, 0) AS flags
FROM cells ORDER BY id, "row", "column"
