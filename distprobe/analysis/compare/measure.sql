-- How far apart each pair of tensors is. Reads `rows_a` and `rows_b`, some steps of the two
-- summaries, and `pairs(id, kind, slot, name_a, stage_a, name_b, stage_b, phase, stage)`.
-- Each side gets its ids first: left free, the planner joins the two on `step` alone.
WITH a AS MATERIALIZED (
    SELECT id, phase, stage, r.* FROM rows_a r JOIN pairs p USING (kind, slot)
    WHERE r.name = name_a AND r.first_rank = stage_a
), b AS MATERIALIZED (
    SELECT id, r.* FROM rows_b r JOIN pairs p USING (kind, slot)
    WHERE r.name = name_b AND r.first_rank = stage_b
), joined AS (
    SELECT id, step, phase, stage, a, b,
        -- A run with one stage knows the order of all its tensors.
        if($order_of_b, b.seq, a.seq) AS seq,
        a.complete AND b.complete AND a.layout IS NOT NULL AND b.layout IS NOT NULL AS complete,
        a.pooled_ranks = b.pooled_ranks AND a.n_calls = b.n_calls
            AND (NOT a.per_batch AND a.pooled_ranks = 1
                OR a.dp_size = b.dp_size AND a.lone_rank = b.lone_rank) AS same_split,
        (a.numel != b.numel) IS TRUE AS resized,
        a.global_shape IS NOT DISTINCT FROM b.global_shape AS same_shape,
        CASE WHEN len(a.sketch) = len(b.sketch) THEN list_distance(a.sketch, b.sketch) END AS raw,
        -- A sum of unreduced terms has a sketch and no statistics.
        coalesce(a.l2, sqrt(a.sketch_squares), 0) AS l2_a,
        coalesce(b.l2, sqrt(b.sketch_squares), 0) AS l2_b,
        greatest(l2_a, l2_b) AS l2,
        -- A port may store a weight with its dimensions in another order. A square one shows that
        -- only by belonging to another class of module, and by an unrelated sketch.
        (NOT a.per_batch AND list_sort(a.global_shape) = list_sort(b.global_shape) AND (
            NOT same_shape OR len(a.global_shape) = 2 AND a.global_shape[1] = a.global_shape[2]
                AND a.module_type != b.module_type AND raw > greatest(l2_a, l2_b) / 2
        )) IS TRUE AS transposed
    FROM a JOIN b USING (id, step)
), angles AS (
    SELECT *, (isfinite(raw) AND isfinite(l2) AND least(l2_a, l2_b) > 0) IS TRUE
            AND NOT transposed AS sketched,
        -- The squared distance between the two, each scaled to length 1. The norms are known
        -- exactly, so only the angle carries the sketch's error.
        least(4, greatest(0,
            (a.sketch_squares / l2_a - b.sketch_squares / l2_b) * (1 / l2_a - 1 / l2_b)
            + raw / l2_a * raw / l2_b)) AS chord,
        greatest(0, abs(l2_a - l2_b) / l2 - $norm_error * coalesce(a.numel, 0)) AS gap,
        -- A lower bound on the distance, from the means and standard deviations, or from the
        -- extremes.
        greatest(
            gap,
            sqrt(((a.mean - b.mean) / greatest(a.rms, b.rms)) ** 2
                + ((a.std - b.std) / greatest(a.rms, b.rms)) ** 2),
            abs(a.abs_mean - b.abs_mean) / greatest(a.rms, b.rms),
            abs(a.max / l2 - b.max / l2), abs(a.min / l2 - b.min / l2)
        ) AS bound
    FROM joined
), distances AS (
    -- The summary holds the majority's copy, so a replica that differs shows only in `copies`.
    SELECT *, same_shape AND a.copies IS NOT DISTINCT FROM b.copies AND coalesce(
            a.fingerprint = b.fingerprint, a.numel IS NULL AND b.numel IS NULL OR raw = 0
        ) IS TRUE AS equal,
        CASE
            WHEN a.fingerprint = b.fingerprint OR l2 = 0 THEN 0
            WHEN least(l2_a, l2_b) = 0 THEN 1
            WHEN NOT sketched THEN if(isfinite(bound), bound, 0)
            -- At so small a distance, the rounding of the norms would distort the formula below.
            WHEN raw / l2 < 1e-5 THEN raw / l2
            ELSE sqrt(gap ** 2 + l2_a / l2 * l2_b / l2 * chord)
        END AS distance
    FROM angles
)
SELECT id, step, complete IS TRUE AS complete, equal, same_split IS TRUE AS same_split, same_shape,
    resized, transposed, a.role, a.setup = b.setup AS same_setup,
    a.numel IS NULL AS absent_a, b.numel IS NULL AS absent_b,
    a.per_batch OR a.pooled_ranks > 1 AS per_batch,
    a.pooled_ranks <= a.dp_size AS whole_per_rank,
    coalesce(greatest(a.numel, b.numel), 0) AS numel,
    coalesce(len(list_filter(a.global_shape, lambda n: n > 1)), 2) AS n_dims,
    distance, CASE WHEN equal AND l2 > 0 THEN 1 WHEN sketched THEN 1 - chord / 2 END AS cosine,
    NOT (equal OR sketched OR least(l2_a, l2_b) = 0) AS bounded,
    if(isfinite(gap), gap, 0) AS gap, a.odd != b.odd AS odd_replicas, a.odd AS odd_a,
    coalesce(a.rms, sqrt(a.sketch_squares / a.numel)) AS rms_a,
    coalesce(b.rms, sqrt(b.sketch_squares / b.numel)) AS rms_b,
    coalesce(CASE WHEN isfinite(greatest(rms_a, rms_b)) THEN greatest(rms_a, rms_b) END, 0) AS rms,
    a.mean AS mean_a, b.mean AS mean_b,
    coalesce(a.n_nan, 0) AS nan_a, coalesce(b.n_nan, 0) AS nan_b,
    coalesce(a.n_inf, 0) AS inf_a, coalesce(b.n_inf, 0) AS inf_b,
    a.loss_scale IS NOT NULL AND b.loss_scale IS NOT NULL AS scaled,
    greatest(a.roundoff, b.roundoff) AS roundoff,
    a.whole_numbers AND b.whole_numbers AS whole_numbers,
    a.lr AS lr_a, b.lr AS lr_b,
    (complete AND coalesce(abs(a.lr - b.lr) > 1e-6 * a.lr, (a.lr IS NULL) != (b.lr IS NULL)))
        IS TRUE AS other_rate,
    a.kind = 'input' AS is_input, a.kind = 'logged' AS is_logged,
    a.kind IN ('param', 'buffer') AS is_weight, ends_with(a.kind, 'grad') AS is_backward,
    a.kind IN ('grad', 'unclipped_grad', 'local_grad') AS is_gradient,
    -- The kinds that the optimizer's step produces.
    a.kind IN ('update', 'optimizer_state', 'saved_param') AS is_result,
    a.kind = 'update' AS is_update,
    NOT (is_input OR is_logged OR is_weight OR is_backward OR is_result) AS is_activation
FROM distances
ORDER BY step, phase, stage, seq, id
