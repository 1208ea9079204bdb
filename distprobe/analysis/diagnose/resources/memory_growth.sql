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
    SELECT attempt, rank, min(step) AS first_step, max(step) + 1 AS end_step, min(time) AS began,
        arg_max(live_losses, step) >= $many_losses AS keeps_losses
    FROM timing GROUP BY ALL
), buffers AS (
    -- The most that distprobe's own rows can take while they wait for the writer.
    SELECT attempt, rank, least(3e8, 10000 * count(*)) AS buffer_bytes FROM shards GROUP BY ALL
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
), spans AS (
    SELECT attempt, rank, memory, length, min(step) AS step, min(time) AS time,
        sum(rise)::DOUBLE AS grown, grown / (max(step) - min(step)) AS per_step,
        max(step) - min(step) AS n_steps, (max(time) - min(time)) / n_steps AS pace,
        min(rise) >= avg(rise) / 4 AS steady
    FROM rises GROUP BY attempt, rank, memory, length HAVING count(*) = 6 AND min(n) >= 3
), judged AS (
    -- Those buffers fill in the first minutes, and alike on all ranks.
    SELECT *, if(
        memory = 'host' AND time - began < 900 AND keeps_losses IS NOT TRUE,
        least(buffer_bytes, if(count(*) OVER peers > 1, greatest(0, min(grown) OVER peers), NULL)), 0
    ) AS ours
    FROM spans JOIN extents USING (attempt, rank) JOIN buffers USING (attempt, rank)
    WINDOW peers AS (PARTITION BY attempt, memory, length)
), growing AS (
    SELECT attempt, rank, memory, step, grown, per_step, n_steps, pace, keeps_losses
    FROM judged WHERE steady AND grown - ours >= $bytes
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
