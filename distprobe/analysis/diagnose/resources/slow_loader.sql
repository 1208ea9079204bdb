-- The first block of steps in which most ranks spend much of their time getting batches.
WITH fetching AS (
    -- A job with no DataLoader is judged by all its time between steps.
    SELECT *, bool_or(loader_seconds IS NOT NULL) OVER (PARTITION BY attempt) AS has_loader,
        if(has_loader, coalesce(loader_seconds, 0), data_seconds) AS seconds,
        seconds - cpu_wait_seconds >= $seconds AS waited,
        (dense_rank() OVER (PARTITION BY attempt ORDER BY step) - 1) // 50 AS block
    FROM timed_steps WHERE first_rank = 0
), by_rank AS (
    -- Workers deliver their batches in bursts, so a loader need not hold up every step. Any other
    -- pause must, or it would be a save or an evaluation.
    SELECT attempt, block, rank, min(step) FILTER (waited) AS step, any_value(has_loader) AS has_loader,
        avg(seconds) AS mean_seconds, avg(step_seconds) AS mean_step,
        sum(seconds) FILTER (waited) >= $share * sum(step_seconds) AND count(*) >= 10
            AND count_if(waited) >= if(any_value(has_loader), 3, 0.8 * count(*)) AS starved,
        mode(sampled_line) FILTER (waited AND sampled_phase = 'data') AS line
    FROM fetching GROUP BY attempt, block, rank
)
SELECT attempt, min(step) FILTER (starved) AS step, list(rank) FILTER (starved) AS ranks,
    any_value(has_loader) AS has_loader, median(mean_seconds) AS seconds,
    median(mean_step) AS step_seconds, mode(line) AS line
FROM by_rank GROUP BY attempt, block HAVING count_if(starved) > count(*) / 2
ORDER BY attempt DESC, block LIMIT 1;
