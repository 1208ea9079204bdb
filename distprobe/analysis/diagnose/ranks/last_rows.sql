-- Each rank's last tensor in one attempt and when it was captured, and how long a step can take.
WITH steps AS (
    SELECT rank, step, min(epoch(time)) AS began, max(epoch(time)) AS ended,
        arg_max({kind: kind, name: name, slot: slot, call: call, first_rank: first_rank, seq: seq},
            (kind NOT IN ('logged', 'saved_param', 'timing', 'pulse'), seq)) AS tensor
    FROM shards WHERE attempt = $attempt AND step >= $since GROUP BY rank, step
), paced AS (
    SELECT *, (lead(began) OVER later - began) / (lead(step) OVER later - step) AS duration
    FROM steps WINDOW later AS (PARTITION BY rank ORDER BY step)
)
SELECT rank, max(step) AS step, max(ended) AS time, unnest(arg_max(tensor, step)),
    median(duration) AS pace
FROM paced GROUP BY rank;
