-- The saves with weights that could be compared with nothing. Optimizer state does not count, nor
-- does a save that is wrong anyway, was overwritten, or was deleted while others were read.
WITH saves AS (
    SELECT checkpoint, attempt, step, count(*) FILTER (is_weight) AS n_weights,
        list(tensor ORDER BY tensor) FILTER (is_weight AND unknown) AS tensors,
        arg_min(unmatched, tensor) FILTER (is_weight AND unknown) AS reason,
        min(unmatched) FILTER (tensor IS NULL) AS unread,
        bool_or(NOT matches_live OR unmatched LIKE 'damaged%') IS TRUE AS wrong,
        bool_or(NOT unknown) AS compared
    FROM (SELECT *, matches_live IS NULL AND weights_step IS NULL AS unknown FROM checkpoints)
    WHERE unmatched IS DISTINCT FROM $saved_again
    GROUP BY checkpoint, attempt, step
)
SELECT checkpoint, attempt, step, n_weights, tensors,
    coalesce(reason, unread, 'none of its tensors stands for a live one') AS reason
FROM saves
WHERE NOT wrong AND (
    tensors IS NOT NULL
    OR NOT compared AND (unread IS DISTINCT FROM $gone OR NOT (SELECT bool_or(compared) FROM saves))
)
ORDER BY attempt, step, checkpoint;
