-- One row if no input of any model changes from one captured step to another.
WITH inputs AS (
    SELECT count(DISTINCT fingerprint) AS n_values, count(*) AS n_steps, min(step, 2)[2] AS second
    FROM tensor_rows WHERE kind = 'input' GROUP BY name, slot, first_rank
)
SELECT min(n_steps) AS n_steps, min(second) AS second FROM inputs
HAVING max(n_values) = 1 AND min(n_steps) >= 5;
