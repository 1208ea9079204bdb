-- The tensors that the report draws, numbered kind by kind in model order.
-- $declared lists parameters' names in the order in which the model declares them.
CREATE OR REPLACE TEMP TABLE report_tensors AS
WITH tensors AS (
    SELECT kind, name, slot, first_rank, min(seq) AS seq, arg_max(dtype, step) AS dtype,
        arg_max(global_shape, step) AS shape, arg_max(layout, step) AS layout,
        arg_min_null(value, step) AS first, arg_max_null(value, step) AS last, max(step) AS last_step,
        max(abs_max) AS abs_max, arg_max(step, abs_max) AS peak_step,
        max(step) FILTER (abs_max > 0) AS last_sound_step,
        min(step) FILTER (n_nan > 0) AS nan_step, min(step) FILTER (n_inf > 0) AS inf_step,
        min(step) FILTER (NOT replicas_agree) AS odd_step
    FROM (
        SELECT *, CASE WHEN n_nan > 0 THEN 'nan'::DOUBLE WHEN kind = 'logged' THEN mean ELSE rms END
            AS value
        -- Of the gradients' pulse only the norm is the job's own, and that has its curve.
        FROM report_rows WHERE kind != 'saved_param' AND NOT (kind = 'pulse' AND name LIKE '%grad')
    )
    GROUP BY kind, name, slot, first_rank
), declared AS (
    SELECT unnest(names) AS name, generate_subscripts(names, 1) AS place
    FROM (SELECT $declared::VARCHAR[] AS names)
)
SELECT tensors.*, row_number() OVER (ORDER BY
    kind, if(kind = 'optimizer_state', slot, ''), first_rank, place,
    -- Gradients are computed from the last layer to the first.
    if(kind LIKE '%grad', -seq, seq),
    -- Numbers are padded, so that layer 10 follows layer 9.
    regexp_replace(regexp_replace(name, '\d+', '00000000\0', 'g'), '0*(\d{9})', '\1', 'g'), slot
) - 1 AS id
FROM tensors LEFT JOIN declared USING (name)
