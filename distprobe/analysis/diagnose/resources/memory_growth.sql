-- The ranks whose memory has risen steadily to the end of an attempt, and what they have left.
WITH timing AS (
    SELECT attempt, rank, host, step, epoch(time) AS time, live_losses, host_bytes, host_free_bytes,
        device_bytes, device_total_bytes - device_peak_bytes AS device_free_bytes
    FROM shards WHERE kind = 'timing'
), readings AS (
    SELECT attempt, rank, host, step, time, live_losses, unnest([
        {memory: 'host', used: host_bytes, free: host_free_bytes},
        {memory: 'device', used: device_bytes, free: device_free_bytes}
    ], recursive := true)
    FROM timing
), extents AS (
    SELECT attempt, rank, min(step) AS first_step, max(step) + 1 AS end_step FROM timing GROUP BY ALL
), floors AS (
    -- Caches fill at the start, so only the end is judged, over two lengths. The least of each
    -- sixth leaves out whatever comes and goes.
    SELECT attempt, rank, memory, length,
        floor(6 * (end_step - step - 1) / (length * (end_step - first_step))) AS part,
        min(used) AS low, min(step) AS step, min(time) AS time, count(*) AS n
    FROM readings JOIN extents USING (attempt, rank), (VALUES (0.75), (0.25)) lengths(length)
    WHERE used IS NOT NULL AND part < 6 GROUP BY ALL
), rises AS (
    SELECT *, low - lag(low) OVER (PARTITION BY attempt, rank, memory, length ORDER BY step) AS rise
    FROM floors
), growing AS (
    SELECT attempt, rank, memory, min(step) AS step, sum(rise)::DOUBLE AS grown,
        grown / (max(step) - min(step)) AS per_step, max(step) - min(step) AS n_steps,
        (max(time) - min(time)) / n_steps AS pace
    FROM rises GROUP BY attempt, rank, memory, length
    HAVING count(*) = 6 AND min(n) >= 3 AND grown >= $bytes AND min(rise) >= avg(rise) / 4
    QUALIFY row_number() OVER (PARTITION BY attempt, rank, memory ORDER BY length DESC) = 1
), latest_readings AS (
    SELECT attempt, rank, memory, any_value(host) AS host, max(step) AS last_step,
        arg_max(used, step) AS used, arg_max(free, step) AS free,
        max(step) FILTER (free IS NOT NULL) AS free_step, arg_max(live_losses, step) AS live_losses
    FROM readings SEMI JOIN growing USING (attempt, rank, memory) GROUP BY attempt, rank, memory
)
-- The ranks of one host use up its memory together.
SELECT *, greatest(0, free_step - last_step + free / if(
    memory = 'host', sum(per_step) OVER (PARTITION BY attempt, memory, host), per_step
)) AS steps_left
FROM growing JOIN latest_readings USING (attempt, rank, memory)
WHERE free IS NOT NULL QUALIFY steps_left * pace <= $days * 86400
ORDER BY attempt DESC, steps_left, per_step DESC, rank;
