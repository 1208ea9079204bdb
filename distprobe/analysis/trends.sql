-- One row for each tensor in the view `shown`, in model order, with its history in up to 16 bins.
-- A bin keeps its largest value, so that a spike shows.
WITH steps AS (
    SELECT kind, step, ntile(16) OVER (PARTITION BY kind ORDER BY step) - 1 AS bin
    FROM (SELECT DISTINCT kind, step FROM shown)
), bins AS (
    SELECT kind, name, slot, first_rank, bin, min(seq) AS seq, max(abs_max) AS abs_max,
        arg_min_null(value, step) AS first, arg_max_null(value, step) AS last, max(value) AS peak,
        min(step) FILTER (n_nan > 0) AS nan_step, min(step) FILTER (n_inf > 0) AS inf_step,
        min(step) FILTER (NOT replicas_agree) AS odd_step,
        bool_or(NOT complete) AS incomplete, bool_or(numel IS NULL AND complete) AS absent,
        bool_or(layout = 'partial') AS partial,
        max(mean) AS mean, max(std) AS std, min(min) AS min, max(max) AS max
    FROM (SELECT *, CASE WHEN kind = 'logged' THEN mean ELSE rms END AS value FROM shown)
    JOIN steps USING (kind, step)
    GROUP BY kind, name, slot, first_rank, bin
), kinds AS (
    SELECT kind, min(step) AS first_step, max(step) AS last_step, max(bin) + 1 AS n_bins
    FROM steps GROUP BY kind
)
SELECT kind, name, slot, first_rank, first_step, last_step, n_bins,
    arg_min_null(first, bin) AS first, arg_max_null(last, bin) AS last, max(abs_max) AS abs_max,
    list({bin: bin, peak: peak, bad: coalesce(nan_step, inf_step) IS NOT NULL}) AS bins,
    min(nan_step) AS nan_step, min(inf_step) AS inf_step, min(odd_step) AS odd_step,
    bool_or(incomplete) AS incomplete, bool_or(absent) AS absent, bool_or(partial) AS partial,
    -- These four are for a kind that has one step.
    max(mean) AS mean, max(std) AS std, min(min) AS min, max(max) AS max
FROM bins JOIN kinds USING (kind)
GROUP BY kind, name, slot, first_rank, first_step, last_step, n_bins
ORDER BY kind != 'logged', min(min(seq)) OVER (PARTITION BY kind), kind, first_rank,
    -- Gradients are computed from the last layer to the first.
    CASE WHEN kind LIKE '%grad' THEN -min(seq) ELSE min(seq) END, name, slot;
