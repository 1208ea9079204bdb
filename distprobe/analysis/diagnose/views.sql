-- What the rules' queries share. `rank_rows` is `rows_of_shards` or `rows_of_summary`.

-- The part of a training step that makes each kind of row.
CREATE OR REPLACE TEMP MACRO is_weight(kind) AS kind IN ('param', 'buffer');
CREATE OR REPLACE TEMP MACRO is_forward(kind) AS kind IN ('input', 'activation');
CREATE OR REPLACE TEMP MACRO is_unreduced_grad(kind) AS kind IN ('activation_grad', 'local_grad');
CREATE OR REPLACE TEMP MACRO is_reduced_grad(kind) AS kind IN ('unclipped_grad', 'grad');
CREATE OR REPLACE TEMP MACRO is_grad(kind) AS is_unreduced_grad(kind) OR is_reduced_grad(kind);
CREATE OR REPLACE TEMP MACRO is_optimizer_output(kind) AS kind IN ('update', 'optimizer_state');

-- The order in which a fault spreads through one step, and null for any other kind. The numbers
-- are only for sorting: to pick out a part of the step, use the macros above.
CREATE OR REPLACE TEMP MACRO phase(kind) AS CASE
    WHEN is_weight(kind) THEN 0
    WHEN is_forward(kind) THEN 1
    WHEN kind = 'logged' THEN 2
    WHEN is_unreduced_grad(kind) THEN 3
    WHEN is_reduced_grad(kind) THEN 4
    WHEN is_optimizer_output(kind) THEN 5
    WHEN kind = 'saved_param' THEN 6
END;
-- Sorts the rows of one step by cause and effect. Backward meets the pipeline's last stage first.
CREATE OR REPLACE TEMP MACRO place(kind, first_rank, seq) AS
    [phase(kind), if(is_grad(kind), -first_rank, first_rank), seq];
CREATE OR REPLACE TEMP MACRO is_loss(kind, name) AS
    kind = 'logged' AND regexp_matches(name, '(?i)^(.*\.|train(ing)?[/_])?loss$');
CREATE OR REPLACE TEMP MACRO is_float(dtype) AS dtype LIKE '%float%';
-- Null in place of an error or an infinity.
CREATE OR REPLACE TEMP MACRO log_of(x) AS CASE WHEN x > 0 AND isfinite(x) THEN ln(x) END;

CREATE OR REPLACE TEMP VIEW rows_of_shards AS
SELECT attempt, step, rank, kind, name, slot, call, seq, first_rank, dp_rank, layout, numel,
    n_nan, n_inf, abs_max, rms, std, fingerprint, loss_scale
FROM latest_shards;

-- A step is `sound` if its gradients are finite, so no loss scaler skipped it. Steps that continue
-- each other share an `era`. A new era begins where a rerun stopped short of an earlier attempt, so
-- that the next step's rows come from that earlier attempt again.
CREATE OR REPLACE TEMP TABLE captured_steps AS
WITH steps AS (
    SELECT step, max(attempt) AS attempt, min(loss_scale) AS loss_scale,
        count(*) FILTER (is_grad(kind) AND n_nan + n_inf > 0) = 0 AS sound,
        bool_or(is_grad(kind)) AS has_gradients,
        max(attempt) < lag(max(attempt)) OVER (ORDER BY step) AS breaks
    FROM latest GROUP BY step
)
SELECT step, attempt, loss_scale, sound, has_gradients,
    count(*) FILTER (breaks) OVER (ORDER BY step) AS era
FROM steps;

-- Nearly every rule reads the summary's narrow columns, so they are decoded once.
CREATE OR REPLACE TEMP TABLE tensor_rows AS
SELECT l.* EXCLUDE (sketch, hist_exp, hist_count, bounds, bound_counts), sound, era
FROM latest l JOIN captured_steps USING (attempt, step) WHERE phase(kind) IS NOT NULL;

-- Without shards, a tensor's summary stands for its worst rank.
CREATE OR REPLACE TEMP VIEW rows_of_summary AS
SELECT attempt, step, if(layout = 'local' OR n_ranks = 1, worst_rank, NULL) AS rank, kind, name,
    slot, 0 AS call, seq, first_rank, NULL::INTEGER AS dp_rank, layout, numel, n_nan, n_inf,
    abs_max, if(layout = 'local', rank_rms_max, rms) AS rms, std, fingerprint, loss_scale
FROM tensor_rows;
