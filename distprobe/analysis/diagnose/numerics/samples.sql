-- Each sample of $step, with the highest loss that any sample had in the 20 steps before.
WITH earlier AS (
    SELECT name, slot, max(max) AS earlier_high FROM latest
    WHERE kind = 'sample' AND step BETWEEN $step - 20 AND $step - 1 GROUP BY ALL
)
SELECT rank, micro_batch, name || slot AS term, earlier_high,
    generate_subscripts(sample_losses, 1) - 1 AS position, unnest(sample_losses) AS loss,
    unnest(sample_labels) AS labels, unnest(sample_indices) AS index
FROM latest_shards LEFT JOIN earlier USING (name, slot)
WHERE kind = 'sample' AND step = $step
ORDER BY rank, micro_batch, term, position;
