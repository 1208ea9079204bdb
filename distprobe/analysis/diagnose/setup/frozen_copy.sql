-- One row if most weight matrices that train start out equal to one that stays as it is.
WITH params AS (
    SELECT name, first_rank, arg_min(fingerprint, step) AS start,
        count(DISTINCT fingerprint) > 1 AS moves
    FROM tensor_rows WHERE kind = 'param' AND len(global_shape) > 1 AND std > 0
    GROUP BY ALL HAVING count(*) > 2
)
SELECT min(frozen.name) AS copy
FROM (FROM params WHERE moves) trained LEFT JOIN (FROM params WHERE NOT moves) frozen USING (start)
HAVING count(frozen.name) > 0.9 * count(*);
