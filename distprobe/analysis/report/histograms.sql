-- The steps at which a tensor's histogram is kept. Its size must be known before it is joined.
CREATE OR REPLACE TEMP TABLE report_histograms AS
SELECT kind, name, slot, first_rank, id, step
FROM report_tensors JOIN report_columns USING (kind) WHERE sampled
UNION
SELECT kind, name, slot, first_rank, id, unnest([peak_step, last_sound_step, least(nan_step, inf_step)])
FROM report_tensors
UNION
-- The steps that findings name.
SELECT kind, name, slot, first_rank, id, step FROM report_tensors JOIN (
    SELECT unnest($kinds::VARCHAR[]) AS kind, unnest($names::VARCHAR[]) AS name,
        unnest($steps::BIGINT[]) AS step
) USING (kind, name)
