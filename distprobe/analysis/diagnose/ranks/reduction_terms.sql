-- Some parameters' reduced gradients at one step, each with every term that should be in it.
SELECT name, rank, dp_rank, call, list_transform(
    own.sketch, lambda x: x * coalesce(reduce_scale, 1) / coalesce(n_replicas, 1)
) AS term, reduced.sketch AS total
FROM shards own JOIN summary reduced USING (attempt, step, name, first_rank)
WHERE attempt = $attempt AND step = $step AND first_rank = $first_rank
    AND list_contains($names, name) AND own.kind = 'local_grad'
    AND reduced.kind = $kind AND own.sketch IS NOT NULL;
